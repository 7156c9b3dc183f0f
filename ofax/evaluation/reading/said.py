"""What a system meant by its cells in a table, which may hold a whole reply or only a letter."""

import unicodedata
from contextlib import suppress
from dataclasses import replace

from ofax.evaluation.rows import Results, Row
from ofax.readers.fields.answers import first_number
from ofax.readers.fields.cells import parse_written, plain_value
from ofax.readers.fields.columns import ANSWERS
from ofax.readers.fields.row import TableRow
from ofax.records import SAID, SAID_COLUMNS, Prediction
from ofax.replies.forgiving import is_tagged, read_any
from ofax.replies.pointing import without_boxes
from ofax.tasks.choices import choice_by_letter
from ofax.tasks.sameness import same_answer


def read_said(row: TableRow, row_id: str) -> Prediction:
    values: dict[str, object] = {}
    for field, column in SAID_COLUMNS.items():
        if field == "evidence":
            continue  # `with_boxes` reads it.
        cell = row.one(column) if column in row.headers else plain_value(row.raw.get(column))
        is_written = isinstance(cell, str) and SAID[field] is not str
        values[field] = _parsed(cell) if is_written else cell or None
    said = Prediction.from_json(row_id, values | {"confidence": read_confidence(row)})
    points = "predicted_evidence" in row.headers
    answer, reason = (
        without_boxes(text, has_plain_lists=points) for text in (said.answer, said.explanation)
    )
    said = replace(said, answer=answer, explanation=reason)
    is_whole_reply = "predicted_explanation" not in row.headers or is_tagged(said.answer)
    if is_whole_reply:
        answer, reason = read_any(said.answer)
        said = replace(
            said, answer=answer, explanation=said.explanation or reason, text=said.answer
        )
    return replace(said, answer=_choice_meant(said.answer, row))


def _parsed(cell: str) -> object:
    """A spreadsheet saves True as TRUE."""
    return parse_written(cell.lower() if cell.isalpha() else cell)


def read_confidence(row: TableRow) -> float | None:
    """Another program's may be on a scale of its own, and is then not used."""
    text = unicodedata.normalize("NFKC", row.one("confidence")).replace(",", ".")
    with suppress(ValueError):
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= value <= 1:
            return value
    return None


def _first_place(row: TableRow) -> int | None:
    """The number of the first choice, if this row gives its right answer as such a number."""
    field = next((name for name in ANSWERS if name in row.headers), "answer")
    answer = row.one(field)
    is_number = answer.isdigit() and (field == "answer_index" or answer not in row.places)
    return first_number(row) if is_number else None


def _choice_meant(answer: str, row: TableRow) -> str:
    """A system may name a choice as the table's right answer may: by its letter, or its number."""
    first = _first_place(row)
    if first is not None and answer.isdigit() and first <= int(answer) < first + len(row.places):
        return row.places[int(answer) - first]
    return choice_by_letter(answer, row.places)


def as_meant(results: Results) -> Results:
    """Other programs' answers, in the words of each row's task."""
    return replace(results, rows=[replace(row, said=_meant(row)) for row in results.rows])


def _meant(row: Row) -> Prediction:
    said = row.said
    example = row.example
    if any(same_answer(said.text, gold) for gold in example.answers):  # It was no reason, then.
        said = replace(said, answer=said.text, explanation="")
    answer = row.rules.named_in(said.answer.strip(), example)
    if not row.rules.published:  # A VCR model's answer only names a choice.
        answer = said.choice or answer
    elif answer in example.choices:
        answer = row.rules.given(example, answer)
    elif answer not in row.rules.candidates(example):
        answer = row.rules.meant(answer)
    # The word goes once. The OFA-X authors' scorer strips its letters.
    explanation = said.explanation.strip().removeprefix("because ").strip()
    return replace(said, answer=answer, explanation=explanation)
