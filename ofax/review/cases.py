"""The rows that await a person. Each is read only when it is shown, so that a start is quick."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from ofax.common.images import upright_size
from ofax.errors import OfaxError, naming
from ofax.evaluation.reading.said import read_confidence, read_said
from ofax.evaluation.rows import hash_of
from ofax.readers.fields import RowReader
from ofax.readers.fields.cells import plain_value
from ofax.readers.fields.columns import TO_TRAIN
from ofax.readers.fields.pictures import names_of, pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import TableQuestion
from ofax.readers.split_names import split_named
from ofax.records import SAID_COLUMNS, Evidence, Example, Prediction

FIELDS = (*TO_TRAIN, "predicted_answer", "predicted_explanation", "predicted_evidence")
_IDENTITY = (*FIELDS, "confidence")
"""What the model said is part of it, as next week's pictures may have this week's names."""


@dataclass(frozen=True)
class Case:
    example: Example
    """With its label, if it has one. All boxes are in pixels of its first picture."""
    said: Prediction
    split: str | None
    is_held_out: bool
    is_guess: bool = False
    """At this question, the model that spoke is not shown to beat guessing."""


Cases = dict[str, Callable[[], Case]]
"""By key, in the order in which they are to be reviewed."""


def key_of(*identity: object) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def from_table(
    questions: Iterable[TableQuestion], reader: RowReader, held_out: Collection[str]
) -> Cases:
    """Of a table that `predict` wrote. `held_out` are the hashes of val and test pictures."""
    found = []
    for question in questions:
        row = question.row
        if "predicted_answer" not in row.headers:
            raise OfaxError(
                f"{row.origin} has no predicted_answer. Give a table that `ofax predict` wrote, or "
                "the folder of `ofax audit labels`."
            )
        key = key_of(question.image_names, [row.values.get(field) for field in _IDENTITY])
        found.append((_sureness(row), key, functools.partial(_open, question, reader, held_out)))
    found.sort(key=lambda entry: entry[0])
    return {key: opened for _, key, opened in found}


def _sureness(row: TableRow) -> float:
    """Confidence says nothing about an unfamiliar row."""
    confidence = read_confidence(row)
    return -1 if confidence is None or plain_value(row.raw.get("unfamiliar")) else confidence


def _open(question: TableQuestion, reader: RowReader, held_out: Collection[str]) -> Case:
    row = question.row
    pictures = tuple(question.pictures())
    others = row.other_cells(FIELDS)
    example = replace(
        row.asked(""),
        id=row.own_id() or "",
        pictures=pictures,
        file=names_of(pictures_in(row)),
        answers=dict.fromkeys(reader.answers(row), 1.0),
        explanations=row.explanations(),
        evidence=_in_pixels(row, "evidence", reader.box_format, pictures),
        columns={name: others[name] for name in others if name not in SAID_COLUMNS.values()},
    )
    said = read_said(row, example.id)
    evidence = _in_pixels(row, "predicted_evidence", "corners", pictures)
    if said.cut and not evidence:  # It never came as far as its boxes.
        evidence = None
    said = replace(said, answer=said.choice or said.answer, evidence=evidence)
    split = split_named(row.one("split")) or question.split
    is_held_out = split in ("val", "test") or hash_of(pictures) in held_out
    return Case(example, said, split, is_held_out)


def _in_pixels(
    row: TableRow, field: str, box_format: str | None, pictures: Sequence[bytes]
) -> dict[str, list[list[float]]] | None:
    stated = row.evidence(box_format, field)
    if stated is None or not pictures:
        return None
    with naming(row.origin):
        return as_lists(stated.in_pixels(upright_size(pictures[0])))


def as_lists(evidence: Evidence) -> dict[str, list[list[float]]]:
    return {phrase: list(map(list, own)) for phrase, own in evidence.items() if own}
