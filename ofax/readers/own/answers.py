"""Reads a row's answer: a text, several accepted ones, or the place of a choice."""

import re
from typing import Any, NoReturn

from ofax.common.text import field_key
from ofax.errors import OfaxError
from ofax.readers.own.columns import ANSWERS, Named
from ofax.readers.own.lists import several, written_value
from ofax.readers.rows import is_number
from ofax.tasks.own import visible


class AnswerReader:
    """Of one table: where one row's number is an index, another's cannot be taken for a text."""

    def __init__(self) -> None:
        self._seen: dict[str, Named] = {}

    def __call__(self, fields: Named, choices: tuple[str, ...]) -> tuple[str, ...]:
        field = next((name for name in ANSWERS if name in fields.values), "answer")
        value = fields.get(field)
        if value is None or (isinstance(value, str) and not value.strip()):
            return ()
        if field == "answer_index":
            return (_indexed(fields, field, choices),)
        answers = several(fields, field, whole=field == "answer_text")
        if not all(map(visible, answers)):
            fields.refuse(field, "a text that can be seen")
        if field == "answer":
            _refuse_list_of_numbers(fields)
        if not choices:
            return tuple(answer.lower() for answer in answers)  # Or "Yes" would not match "yes".
        if isinstance(value, bool):
            answers = (str(value),) if _choice(str(value), choices) else answers
        chosen = [_choice(answer, choices) for answer in answers]
        if field == "answer" and (index := _index(value)) in range(len(choices)):
            return (self._index_or_text(fields, choices[index], chosen[0]),)  # type: ignore[index]
        if None in chosen:
            fields.refuse(
                field, f"one of the row's choices, or its place from 0: {' | '.join(choices)}"
            )
        return tuple(filter(None, chosen))

    def _index_or_text(self, fields: Named, indexed: str, spelt: str | None) -> str:
        if spelt != indexed:
            self._seen.setdefault("text" if spelt else "index", fields)
        listed = fields.get("choices")
        among_texts = not (isinstance(listed, list) and all(map(is_number, listed)))
        if spelt and spelt != indexed and is_number(fields.get("answer")) and among_texts:
            _doubt(fields)
        if len(self._seen) > 1:
            _doubt(self._seen["text"])
        return spelt or indexed


def _doubt(fields: Named) -> NoReturn:
    name = fields.headers["answer"]
    raise OfaxError(
        f"{fields.origin}: the answer {fields.get('answer')} could be a choice's index or its "
        f"text. Say which, with --column answer_index={name} or --column answer_text={name}."
    )


def _index(value: Any) -> int | None:
    """Of a whole number, or of a letter from A."""
    if is_number(value):
        return int(value) if value == int(value) else None
    match = (
        re.fullmatch(r"\s*(?:([0-9]{1,4})|([A-Z]))\s*", value) if isinstance(value, str) else None
    )
    return match and (int(match[1]) if match[1] else ord(match[2]) - ord("A"))


def _indexed(fields: Named, field: str, choices: tuple[str, ...]) -> str:
    index = _index(fields.get(field))
    if index is None or index not in range(len(choices)):
        fields.refuse(field, f"the place of one of the row's {len(choices)} choices, from 0 or A")
    return choices[index]


def _choice(answer: str, choices: tuple[str, ...]) -> str | None:
    alike = [choice for choice in choices if choice.casefold() == answer.casefold()]
    return answer if answer in alike else alike[0] if len(set(alike)) == 1 else None


def _refuse_list_of_numbers(fields: Named) -> None:
    """It may be a box or an interval. Under a header in the plural, it is several answers."""
    value, name = written_value(fields, "answer"), fields.headers["answer"]
    numbers = isinstance(value, list) and len(value) > 1 and all(map(is_number, value))
    if numbers and field_key(name) != "answers":
        raise OfaxError(
            f"{fields.origin}: {value} could be one answer or {len(value)} accepted ones. For "
            f"one, give --column answer_text={name}. For several, name the column answers."
        )
