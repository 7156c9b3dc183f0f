"""Reads a row's answer: a text, several accepted ones, or one or more of its choices."""

import re
from typing import NoReturn

from ofax.common.csv_files import field_key
from ofax.errors import OfaxError
from ofax.readers.fields.columns import ANSWERS
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import is_number
from ofax.tasks.choices import LETTER, by_letters, choices_named, naming
from ofax.tasks.sameness import same_answer
from ofax.tasks.spelling import as_any_program_writes, visible


class NoneOfTheChoices(OfaxError):
    pass


class AnswerReader:
    """Of one table: where one row's number is a place, another's cannot be taken for a text."""

    def __init__(self) -> None:
        self._seen: dict[str, TableRow] = {}

    def __call__(self, row: TableRow) -> tuple[str, ...]:
        field = next((name for name in ANSWERS if name in row.headers), "answer")
        value, places = row.get(field), row.places
        if value is None:
            return ()
        if field == "answer_index":
            return (_by_letters(row, field) or _at_place(row, field),)
        answers = _texts(row, field)
        if not places:
            return tuple(map(as_any_program_writes, answers))
        chosen = [choice_meant(answer, places) for answer in answers]
        place = _place(row, field)
        if field == "answer" and place is not None and place < len(places) and places[place]:
            return (self._place_or_text(row, places[place], chosen[0]),)
        if None not in chosen:
            return tuple(filter(None, chosen))
        if several := _by_letters(row, field):
            return (several,)
        raise NoneOfTheChoices(
            f"{row.origin}: {field} is {value!r:.80}. It must be one of the row's choices, or its "
            f"place from {first_number(row)} or A, or name several, as AC does: "
            f"{' | '.join(places):.500}. Choices in one cell stand between bars. For a column "
            "that holds no choices, give --ignore-column."
        )

    def _place_or_text(self, row: TableRow, at_place: str, spelt: str | None) -> str:
        if spelt != at_place:
            self._seen.setdefault("text" if spelt else "place", row)
        listed = row.get("choices")
        among_texts = not (isinstance(listed, list) and all(map(is_number, listed)))
        if spelt and spelt != at_place and is_number(row.get("answer")) and among_texts:
            _doubt(row)
        if len(self._seen) > 1:
            _doubt(self._seen["text"])
        return spelt or at_place


def _texts(row: TableRow, field: str) -> tuple[str, ...]:
    if isinstance(value := row.get(field), bool):
        return (str(value),)
    if tagged := row.tagged_reply(field):
        answers: tuple[str, ...] = tagged[:1]
    elif field == "answer_text":
        answers = (row.one(field),)
    else:
        answers = row.several(field)
        _refuse_list_of_numbers(row)
    if not all(map(visible, answers)):
        row.refuse(field, "a text that can be seen")
    return answers


def _doubt(row: TableRow) -> NoReturn:
    name = row.header("answer")
    raise OfaxError(
        f"{row.origin}: the answer {row.get('answer')} could be a choice's index or its "
        f"text. Say which, with --column answer_index={name} or --column answer_text={name}."
    )


def first_number(row: TableRow) -> int:
    """Places count from 0, unless the choices are labelled from 1, as option1 and option2 are."""
    if len(row.headers.get("choices", ())) > 1:
        return int(bool(re.search(r"(?<!\d)1$", row.header("choices"))))
    labels = row.choice_labels()
    return int(bool(labels) and labels[0] == "1")


def _place(row: TableRow, field: str) -> int | None:
    """From 0, of a whole number, a letter from A, or VCR's name for a choice."""
    value = row.get(field)
    if isinstance(value, str):
        text = as_any_program_writes(value.strip())
        if letter := LETTER.fullmatch(text):
            return ord(letter[1].upper()) - ord("A")
        if name := re.fullmatch(r"answer([0-9])", text):
            return int(name[1])
        value = int(text) if re.fullmatch(r"[0-9]{1,4}", text) else None
    if is_number(value) and value == int(value) and value >= first_number(row):
        return int(value) - first_number(row)
    return None


def _at_place(row: TableRow, field: str) -> str:
    place, places = _place(row, field), row.places
    if place is None or place >= len(places) or not places[place]:
        first = first_number(row)
        row.refuse(field, f"the place of one of the row's {len(places)} choices, from {first} or A")
    return places[place]


def _by_letters(row: TableRow, field: str) -> str | None:
    value = row.get(field)
    return by_letters(value.strip(), row.places) if isinstance(value, str) else None


def choice_meant(answer: str, choices: tuple[str, ...]) -> str | None:
    """The choice that an answer spells in any way, or the several that it lists."""
    if answer in choices:
        return answer
    if labelled := re.fullmatch(r"\(?([A-Z])[.)]\s+(.+)", answer):  # B) dog
        place = ord(labelled[1]) - ord("A")
        if choices[place : place + 1] == (labelled[2],):
            return labelled[2]
    if same := next((each for each in choices if same_answer(answer, each, choices)), None):
        return same
    return naming(choices_named(answer, choices)) or None


def _refuse_list_of_numbers(row: TableRow) -> None:
    """It may be a box or an interval. Under a header in the plural, it is several answers."""
    value, name = row.written("answer"), row.header("answer")
    numbers = isinstance(value, list) and len(value) > 1 and all(map(is_number, value))
    if numbers and field_key(name) != "answers":
        raise OfaxError(
            f"{row.origin}: {value} could be one answer or {len(value)} accepted ones. For "
            f"one, give --column answer_text={name}. For several, name the column answers."
        )
