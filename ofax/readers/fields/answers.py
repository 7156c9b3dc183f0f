"""Reads a row's answer: a text, several accepted ones, or the place of a choice."""

import re
from typing import NoReturn

from ofax.common.csv_files import field_key
from ofax.errors import OfaxError
from ofax.readers.fields.columns import ANSWERS
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import is_number
from ofax.tasks.own import visible


class NoneOfTheChoices(OfaxError):
    pass


class AnswerReader:
    """Of one table: where one row's number is a place, another's cannot be taken for a text."""

    def __init__(self) -> None:
        self._seen: dict[str, TableRow] = {}

    def __call__(self, row: TableRow) -> tuple[str, ...]:
        field = next((name for name in ANSWERS if name in row.headers), "answer")
        value, places = row.get(field), row.places()
        if value is None:
            return ()
        if field == "answer_index":
            return (_at_place(row, field),)
        answers = _texts(row, field)
        if not places:
            return tuple(answer.lower() for answer in answers)  # Or "Yes" would not match "yes".
        if isinstance(value, bool) and _choice(str(value), places):
            answers = (str(value),)
        chosen = [_choice(answer, places) for answer in answers]
        place = _place(row, field)
        if field == "answer" and place is not None and place < len(places) and places[place]:
            return (self._place_or_text(row, places[place], chosen[0]),)
        if None in chosen:
            raise NoneOfTheChoices(
                f"{row.origin}: {field} is {value!r:.80}. It must be one of the row's choices, or "
                f"its place from {_first_number(row)}: {' | '.join(places)}."
            )
        return tuple(filter(None, chosen))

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


def _first_number(row: TableRow) -> int:
    """Places count from 0, unless the choices stand under option1, option2 and so on."""
    several = len(row.headers.get("choices", ())) > 1
    return int(several and bool(re.search(r"(?<!\d)1$", row.header("choices"))))


def _place(row: TableRow, field: str) -> int | None:
    """From 0, of a whole number, a letter from A, or VCR's name for a choice."""
    value = row.get(field)
    if isinstance(value, str):
        if letter := re.fullmatch(r"\s*([A-Z])\s*", value):
            return ord(letter[1]) - ord("A")
        if name := re.fullmatch(r"\s*answer([0-9])\s*", value):
            return int(name[1])
        value = int(value) if re.fullmatch(r"\s*[0-9]{1,4}\s*", value) else None
    if is_number(value) and value == int(value) and value >= _first_number(row):
        return int(value) - _first_number(row)
    return None


def _at_place(row: TableRow, field: str) -> str:
    place, places = _place(row, field), row.places()
    if place is None or place >= len(places) or not places[place]:
        first = _first_number(row)
        row.refuse(field, f"the place of one of the row's {len(places)} choices, from {first} or A")
    return places[place]


def _choice(answer: str, choices: tuple[str, ...]) -> str | None:
    alike = [choice for choice in choices if choice.casefold() == answer.casefold()]
    return answer if answer in alike else alike[0] if len(set(alike)) == 1 else None


def _refuse_list_of_numbers(row: TableRow) -> None:
    """It may be a box or an interval. Under a header in the plural, it is several answers."""
    value, name = row.written("answer"), row.header("answer")
    numbers = isinstance(value, list) and len(value) > 1 and all(map(is_number, value))
    if numbers and field_key(name) != "answers":
        raise OfaxError(
            f"{row.origin}: {value} could be one answer or {len(value)} accepted ones. For "
            f"one, give --column answer_text={name}. For several, name the column answers."
        )
