"""VQA-X: the original release with VQA v2, and e-ViL's and NLX-GPT's versions."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ofax.common.text import plain, read_json_object, stream_json_list
from ofax.errors import OfaxError, naming
from ofax.readers.fields.evidence import StatedEvidence, read_evidence
from ofax.readers.layouts import SourceFile
from ofax.readers.rows import Dropped, Fields, Row, is_number, is_text, json_rows, keyed_rows
from ofax.records import Example
from ofax.tasks import vqa_answers as vqa


def _row(
    split: str, example: Example, image: str, origin: str, evidence: StatedEvidence | None = None
) -> Row | Dropped:
    # e-ViL keeps only answers from a closed vocabulary. A question left with none teaches
    # nothing, but still counts, as wrong, in val and test.
    if split == "train" and not example.answers:
        return Dropped("training rows with no accepted answer")
    return Row(split, example, image, origin, evidence=evidence)


def read_evil(file: SourceFile) -> Iterator[Row | Dropped]:
    for fields in json_rows(file.path):
        label = fields.get("label")
        if not isinstance(label, dict) or not all(
            is_text(answer) and is_number(score) and 0 < score <= 1
            for answer, score in label.items()
        ):
            fields.refuse("label", 'answers with scores above 0 and up to 1, like {"yes": 1.0}')
        example = Example(
            id=fields.id("question_id"),
            task="vqax",
            question=fields.text("sent"),
            # Sorted, so that the keys' order changes neither training nor fingerprint.
            answers={
                plain(answer).strip(): float(score) for answer, score in sorted(label.items())
            },
            explanations=fields.texts("explanation"),
        )
        image = fields.text("img_id").removesuffix(".jpg") + ".jpg"
        with naming(fields.origin):
            evidence = read_evidence(fields.get("evidence"), None)  # The demo's rows have it.
        yield _row(file.split, example, image, fields.origin, evidence)


def _voted(fields: Fields) -> dict[str, Any]:
    """`answers` and `votes` from the ten raw answers, the most voted and first given first."""
    given = fields.get("answers")
    if not isinstance(given, list) or not all(
        isinstance(a, dict) and is_text(a.get("answer")) for a in given
    ):
        fields.refuse("answers", 'a list of objects like {"answer": "yes"}')
    votes = dict(Counter(vqa.normalise(plain(entry["answer"])) for entry in given).most_common())
    return {
        "votes": votes,
        "answers": {answer: vqa.credit(n) for answer, n in votes.items() if answer},
    }


def read_nlxgpt(file: SourceFile) -> Iterator[Row | Dropped]:
    for key, fields in keyed_rows(file.path):
        texts = {"question": fields.text("question"), "explanations": fields.texts("explanation")}
        example = Example(id=key, task="vqax", **{**texts, **_voted(fields)})
        yield _row(file.split, example, fields.text("image_name"), fields.origin)


class OriginalRelease:
    """It holds explanations alone. Questions and answers come from VQA v2, joined by id."""

    def __init__(self, files: Sequence[SourceFile]) -> None:
        self._files = files

    def _find(self, kind: str, wanted: Collection[str]) -> dict[str, Fields]:
        """Most of VQA v2 has no explanation, and its files are large, so they are streamed."""
        found: dict[str, Fields] = {}
        for file in self._files:
            if file.layout == f"VQA v2's {kind}" and len(found) < len(wanted):
                for number, values in enumerate(stream_json_list(file.path, kind), 1):
                    fields = Fields(values, f"{file.path}, row {number}")
                    if fields.id("question_id") in wanted:
                        found[fields.id("question_id")] = fields
        return found

    def read(self, file: SourceFile) -> Iterator[Row | Dropped]:
        explanations = Fields(read_json_object(file.path), str(file.path))
        joined = [self._find(kind, explanations.values) for kind in ("questions", "annotations")]
        images = "train2014" if file.split == "train" else "val2014"  # Test uses val2014 too.
        for key in explanations.values:
            if not all(key in part for part in joined):
                raise OfaxError(
                    f"{file.path}: the question {key} is not in VQA v2's questions and "
                    f"annotations. Put both {images} files in the source folder, or add theirs "
                    "with --source."
                )
            question, annotation = (part[key] for part in joined)
            texts = {"question": question.text("question"), "explanations": explanations.texts(key)}
            example = Example(id=key, task="vqax", **{**texts, **_voted(annotation)})
            image = f"COCO_{images}_{question.id('image_id'):0>12}.jpg"
            yield _row(file.split, example, image, f"{file.path}, question {key}")
