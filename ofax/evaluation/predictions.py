"""predictions.jsonl: a model's outputs beside the right ones, all that scoring needs."""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.files import check_version, write_json_lines
from ofax.common.text import plain
from ofax.errors import OfaxError
from ofax.readers.rows import Fields, is_number, is_text, json_line_rows
from ofax.records import Example, Prediction
from ofax.tasks import TASKS, get_task, rules_of

FORMAT_VERSION = 1
PREDICTIONS = "predictions.jsonl"


@dataclass(frozen=True)
class Row:
    id: str
    task: str
    answer: str
    explanation: str
    gold_answers: Mapping[str, float]
    references: tuple[str, ...]
    answer_counts: Mapping[str, float] | None = None
    majority_answer: str | None = None
    text: str | None = None
    """All that was generated."""
    image: str | None = None
    """Names the picture. Rows about one picture are resampled together."""
    question: str | None = None
    choices: tuple[str, ...] | None = None
    file: str | None = None
    """The picture's name in the user's data."""
    columns: Mapping[str, Any] | None = None
    """The other cells of the user's row."""
    cut: bool | None = None
    """The output reached the limit on new tokens."""
    confidence: float | None = None
    probabilities: Mapping[str, float] | None = None
    choice: str | None = None
    decoding: str | None = None
    """In words, if it was not greedy."""
    context: str | None = None
    context_cut: bool | None = None
    picture_in_train: bool | None = None

    @property
    def labelled(self) -> bool:
        """Whether its answer is scored. In VQA-X, a row without an accepted one counts as wrong."""
        return bool(self.gold_answers) or self.task in TASKS

    @property
    def credit(self) -> float:
        return rules_of(self.task).credit(self.answer, self.gold_answers, self.choices or ())

    @property
    def scored_references(self) -> list[str]:
        """As the metrics see them."""
        texts = list(map(rules_of(self.task).as_scored, self.references))
        return texts if self.task in TASKS else list(filter(None, texts))


def make_row(example: Example, prediction: Prediction, decoding: str | None = None) -> Row:
    return Row(
        id=example.id,
        task=example.task,
        answer=prediction.answer,
        explanation=prediction.explanation,
        gold_answers=example.answers,
        references=tuple(map(get_task(example.task).reference, example.explanations)),
        answer_counts=example.votes or None,
        majority_answer=next(iter(example.votes), None),
        text=prediction.text,
        image=picture_name(example),
        question=example.question,
        choices=example.choices or None,
        file=example.file or None,
        columns=example.columns or None,
        cut=prediction.cut or None,
        confidence=prediction.confidence,
        probabilities=prediction.probabilities,
        choice=prediction.choice,
        decoding=decoding,
        context=example.context or None,
        context_cut=prediction.context_cut or None,
        picture_in_train=example.picture_in_train or None,
    )


def decoding_of(rows: Iterable[Row]) -> str | None:
    """How the rows were decoded, unless all were greedily."""
    kinds = {row.decoding for row in rows}
    return " or ".join(sorted(kind or "greedy" for kind in kinds)) if any(kinds) else None


def pictures_in_train(rows: Iterable[Row]) -> dict[str, int]:
    """To add to a task's figures. Empty where the splits share no picture."""
    count = len({row.image or row.id for row in rows if row.picture_in_train})
    return {"pictures_in_train": count} if count else {}


def picture_name(example: Example) -> str | None:
    return hashlib.sha256(b"".join(example.pictures)).hexdigest()[:16] if example.image else None


def write_predictions(path: Path, rows: Iterable[Row]) -> None:
    def fields(row: Row) -> dict[str, Any]:
        values = ((field.name, getattr(row, field.name)) for field in dataclasses.fields(row))
        return {name: value for name, value in values if value is not None}

    write_json_lines(path, ({**fields(row), "format_version": FORMAT_VERSION} for row in rows))


def read_predictions(path: Path) -> list[Row]:
    return unique((parse_row(fields), fields.origin) for fields in json_line_rows(path))


def unique(rows: Iterable[tuple[Row, str]]) -> list[Row]:
    """The rows without their origins. An id that stands twice in one task is refused."""
    found: dict[tuple[str, str], tuple[Row, str]] = {}
    for row, origin in rows:
        if (earlier := found.setdefault((row.task, row.id), (row, origin))[1]) != origin:
            raise OfaxError(f"{origin}: the id {row.id} is also at {earlier}. Keep one of the two.")
    return [row for row, _ in found.values()]


def parse_row(fields: Fields) -> Row:
    if fields.get("format_version") is not None:  # Other programs' files have none.
        check_version(fields.get("format_version"), FORMAT_VERSION, fields.origin)

    def optional_text(name: str) -> str | None:
        return None if fields.get(name) is None else any_text(fields, name)

    def kept(name: str, kind: type) -> Any:
        """Another program's file may use these names for something else."""
        return fields.get(name) if isinstance(fields.get(name), kind) else None

    return Row(
        id=fields.id("id"),
        task=fields.text("task").lower(),
        answer=any_text(fields, "answer"),
        explanation=any_text(fields, "explanation"),
        gold_answers=scores_field(fields, "gold_answers", 1),
        references=fields.texts("references"),
        answer_counts=fields.get("answer_counts") and scores_field(fields, "answer_counts", 1000),
        majority_answer=optional_text("majority_answer"),
        text=optional_text("text"),
        image=optional_text("image"),
        question=kept("question", str),
        choices=tuple(map(str, kept("choices", list) or ())) or None,
        file=kept("file", str),
        columns=kept("columns", dict),
        cut=kept("cut", bool),
        confidence=_confidence(fields),
        probabilities=kept("probabilities", dict),
        choice=kept("choice", str),
        decoding=kept("decoding", str),
        context=kept("context", str),
        context_cut=kept("context_cut", bool),
        picture_in_train=kept("picture_in_train", bool),
    )


def _confidence(fields: Fields) -> float | None:
    value = fields.get("confidence")
    if value is None or (is_number(value) and 0 <= value <= 1):
        return value
    if "format_version" in fields.values:
        fields.refuse("confidence", "a number from 0 to 1")
    return None  # Another program's, on a scale of its own.


def any_text(fields: Fields, name: str) -> str:
    """A text that may be empty."""
    if not is_text(fields.get(name)):
        fields.refuse(name, 'a text, in quotes; "" if there is none')
    return plain(fields.get(name))


def scores_field(fields: Fields, name: str, top: int) -> dict[str, float]:
    values = fields.get(name)
    if not isinstance(values, dict) or not all(
        is_number(v) and 0 <= v <= top for v in values.values()
    ):
        fields.refuse(name, f'answers with numbers from 0 to {top}, like {{"yes": 1}}')
    return {plain(answer): value for answer, value in values.items()}
