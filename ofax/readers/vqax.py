"""VQA-X as the e-ViL benchmark ships it: a JSON list per split."""

from collections.abc import Iterator
from pathlib import Path

from ofax.readers.assets import Assets
from ofax.readers.rows import (
    Dropped,
    Fields,
    Row,
    at_least_one,
    is_number,
    is_text,
    json_rows,
    split_files,
)
from ofax.records import Example
from ofax.text import plain

FILES = {"train_x.json": "train", "val_x.json": "val", "test_x.json": "test"}


def read(source: Path, assets: Assets) -> Iterator[Row | Dropped]:
    for split, path in split_files(source, FILES):
        for fields in at_least_one(json_rows(path), path):
            example = Example(
                id=fields.id("question_id"),
                task="vqax",
                question=fields.text("sent"),
                answers=_answers(fields),
                explanations=fields.texts("explanation"),
            )
            # e-ViL keeps only answers from a closed vocabulary. A question left with none
            # teaches nothing, but still counts, as wrong, in val and test.
            if split == "train" and not example.answers:
                yield Dropped("training rows with no accepted answer")
            else:
                image = fields.text("img_id").removesuffix(".jpg") + ".jpg"
                yield Row(split, example, image, fields.origin)


def _answers(fields: Fields) -> dict[str, float]:
    label = fields.get("label")
    if not isinstance(label, dict) or not all(
        is_text(answer) and is_number(score) and 0 < score <= 1 for answer, score in label.items()
    ):
        fields.refuse("label", 'answers with scores above 0 and up to 1, like {"yes": 1.0}')
    # Sorted, so that the order of a JSON object's keys changes neither training nor fingerprint.
    return {plain(answer).strip(): float(score) for answer, score in sorted(label.items())}
