"""predictions.jsonl: a model's outputs beside the right ones, all that scoring needs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ofax.common.files import check_version, write_json_lines
from ofax.common.text import plain
from ofax.errors import OfaxError
from ofax.evaluation.rows import Row
from ofax.readers.rows import Fields, is_number, is_text, json_line_rows
from ofax.records import Example, Prediction

FORMAT_VERSION = 1
PREDICTIONS = "predictions.jsonl"
_ASKED = {"question": str, "context": str, "file": str, "columns": dict, "picture_in_train": bool}
"""The example's fields that a line holds under their own names."""


def write_predictions(path: Path, rows: Iterable[Row]) -> None:
    write_json_lines(path, map(_as_json, rows))


def _as_json(row: Row) -> dict[str, Any]:
    example = row.example
    optional = {
        **{name: getattr(example, name) for name in _ASKED},
        "choices": example.choices,
        "answer_counts": example.votes,
        "majority_answer": row.majority_answer,
        "guess": row.guess,
        "image": row.picture,
        "decoding": row.decoding,
    }
    if example.evidence is not None:
        optional |= {"canvas": example.canvas, "guessed_box": row.guessed_box}
    return {
        "id": row.id,
        "task": row.task,
        **row.said.as_json(),
        "gold_answers": example.answers,
        "references": example.explanations,
        **({} if example.evidence is None else {"gold_evidence": example.evidence}),
        **{name: value for name, value in optional.items() if value},
        "format_version": FORMAT_VERSION,
    }


def read_predictions(path: Path) -> list[Row]:
    return unique(map(parse_row, json_line_rows(path)))


def unique(rows: Iterable[Row]) -> list[Row]:
    """Refuses an id that stands twice in one task."""
    found: dict[tuple[str, str], Row] = {}
    for row in rows:
        earlier = found.setdefault((row.task, row.id), row).origin
        if earlier != row.origin:
            raise OfaxError(f"{row.origin}: the id {row.id} is also at {earlier}. Keep only one.")
    return list(found.values())


def parse_row(fields: Fields) -> Row:
    """Another program's file has no version, and may use the optional names for something else."""
    if fields.get("format_version") is not None:
        check_version(fields.get("format_version"), FORMAT_VERSION, fields.origin)

    def optional(name: str, kind: type) -> Any:
        return fields.get(name) if isinstance(fields.get(name), kind) else None

    def optional_text(name: str) -> str | None:
        return None if fields.get(name) is None else any_text(fields, name)

    is_ours = "format_version" in fields.values
    asked = {name: optional(name, kind) or kind() for name, kind in _ASKED.items()}
    example = Example(
        fields.id("id"),
        fields.text("task").lower(),
        choices=tuple(map(str, optional("choices", list) or ())),
        answers=scores_field(fields, "gold_answers", 1),
        explanations=fields.texts("references"),
        votes=scores_field(fields, "answer_counts", 1000) if fields.get("answer_counts") else {},
        evidence=_boxes(fields, "gold_evidence"),
        canvas=_numbers(fields, "canvas", 2),
        **asked,
    )
    checked = {
        "answer": any_text(fields, "answer"),
        "explanation": any_text(fields, "explanation"),
        "text": optional_text("text"),
        "confidence": _confidence(fields),
        "evidence": _boxes(fields, "evidence")
        if "gold_evidence" in fields.values or is_ours
        else None,
    }
    return Row(
        example,
        Prediction.from_json(example.id, {**fields.values, **checked}),
        optional_text("image"),
        optional("decoding", str),
        optional_text("majority_answer"),
        optional("guess", str) if is_ours else None,
        _numbers(fields, "guessed_box", 4),
        origin=fields.origin,
    )


def _boxes(fields: Fields, name: str) -> dict[str, list[list[float]]] | None:
    """In the file's own order."""
    value = fields.get(name)
    if value is None:
        return None
    if not isinstance(value, dict) or not all(map(_are_boxes, filter(None, value.values()))):
        fields.refuse(name, 'corners for each phrase, like {"cell": [[10, 20, 110, 220]]}')
    return {phrase: own for phrase, own in value.items() if own}


def _are_boxes(boxes: Any) -> bool:
    return isinstance(boxes, list) and all(
        _is_numbers(box, 4) and box[0] <= box[2] and box[1] <= box[3] for box in boxes
    )


def _is_numbers(value: Any, count: int) -> bool:
    return isinstance(value, list) and len(value) == count and all(map(is_number, value))


def _numbers(fields: Fields, name: str, count: int) -> Any:
    return tuple(fields.get(name)) if _is_numbers(fields.get(name), count) else None


def _confidence(fields: Fields) -> float | None:
    value = fields.get("confidence")
    if is_number(value) and 0 <= value <= 1:
        return float(value)
    if value is not None and "format_version" in fields.values:
        fields.refuse("confidence", "a number from 0 to 1")
    return None  # Another program's, on a scale of its own.


def any_text(fields: Fields, name: str) -> str:
    """A text that may be empty."""
    if not is_text(fields.get(name)):
        fields.refuse(name, 'a text, in quotes; "" if there is none')
    return plain(fields.get(name))


def scores_field(fields: Fields, name: str, top: int) -> dict[str, Any]:
    values = fields.get(name)
    if not isinstance(values, dict) or not all(
        is_number(v) and 0 <= v <= top for v in values.values()
    ):
        fields.refuse(name, f'answers with numbers from 0 to {top}, like {{"yes": 1}}')
    return {plain(answer): value for answer, value in values.items()}
