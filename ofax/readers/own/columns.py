"""Which of a table's columns holds which field."""

import datetime
import functools
from collections.abc import Collection, Mapping
from typing import Any

from ofax.common.text import field_key
from ofax.errors import OfaxError
from ofax.readers.rows import Fields, is_number, is_text

SPELLINGS = {
    "image": (
        "image",
        "image path",
        "image file",
        "image name",
        "file",
        "file name",
        "photo",
        "picture",
    ),
    "question": ("question",),
    "answer": ("answer", "answers"),
    "answer_text": (),
    "answer_index": (),
    "explanation": ("explanation", "explanations", "rationale", "rationales", "reason"),
    "id": ("id",),
    "split": ("split",),
    "choices": ("choices", "options"),
    "boxes": ("boxes",),
}
_SECOND_CHOICES = {
    "image": ("images",),
    "answer_text": ("answer text",),
    "answer_index": ("answer index", "answer idx", "correct choice idx"),
}
"""Taken only where a table has none of a field's usual names."""
REQUIRED = ("image", "question")
ANSWERS = ("answer", "answer_text", "answer_index")


class Named(Fields):
    """A row under our names for its fields."""

    def __init__(self, raw: Fields, headers: Mapping[str, str]) -> None:
        super().__init__({field: raw.values[name] for field, name in headers.items()}, raw.origin)
        self.headers, self._all = headers, list(raw.values)
        self.others = {k: v for k, v in raw.values.items() if k not in headers.values()}

    def hint(self, field: str) -> str:
        found = ", ".join(map(str, self._all))
        return f"The fields are {found}. Say which is the {field} with --column {field}=NAME."

    def alias(self) -> str | None:
        """The user's own id, in a table that has no `id`."""
        names = (name for name in self.others if field_key(str(name)) == "questionid")
        value: Any = None if "id" in self.headers else self.others.get(next(names, None))
        usable = (is_text(value) and value.strip()) or (is_number(value) and value == int(value))
        return Fields({"id": value}, self.origin).id("id") if usable else None

    def kept_cells(self) -> dict[str, Any]:
        return {str(name): as_json(value) for name, value in self.others.items()}


def as_json(value: Any) -> Any:
    """What JSON cannot hold, such as a second picture's bytes, becomes null."""
    if isinstance(value, Mapping):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if isinstance(value, bool) or is_number(value) or is_text(value) else None


class Columns:
    def __init__(self, renames: Mapping[str, str]) -> None:
        if unknown := set(renames) - set(SPELLINGS):
            raise OfaxError(
                f"--column has no field {unknown.pop()!r}. Choose from {', '.join(SPELLINGS)}."
            )
        if len(set(renames) & set(ANSWERS)) > 1:
            raise OfaxError(f"Give --column only one of {', '.join(ANSWERS)}.")
        self._renames, self.identify_headers = renames, functools.cache(self._identify_headers)

    def spellings(self, field: str, *, second_choices: bool = False) -> list[str]:
        """A column that --column names serves that field alone."""
        if field in self._renames:
            return [self._renames[field]]
        if field in ANSWERS and set(self._renames) & set(ANSWERS):
            return []
        taken = set(map(field_key, self._renames.values()))
        names = SPELLINGS[field] + _SECOND_CHOICES.get(field, ()) * second_choices
        return [name for name in names if field_key(name) not in taken]

    def matches(self, field: str, names: Collection[Any], **tier: bool) -> list[str]:
        keys = set(map(field_key, self.spellings(field, **tier)))
        return [name for name in names if field_key(str(name)) in keys]

    def _identify_headers(self, names: tuple[Any, ...]) -> dict[str, list[str]]:
        found = {field: self.matches(field, names) for field in SPELLINGS}
        for field in _SECOND_CHOICES:
            if not any(found[rival] for rival in (ANSWERS if field in ANSWERS else [field])):
                found[field] = self.matches(field, names, second_choices=True)
        return {field: headers for field, headers in found.items() if headers}

    def identify(self, raw: Fields) -> Named:
        found = self.identify_headers(tuple(raw.values))
        for field, headers in found.items():
            if len(headers) > 1:
                raise OfaxError(
                    f"{raw.origin}: both {headers[0]} and {headers[1]} could be the {field}. "
                    f"Remove one, or give --column {field}=NAME."
                )
        named = Named(raw, {field: headers[0] for field, headers in found.items()})
        for field in REQUIRED:
            if field not in found:
                raise OfaxError(f"{raw.origin}: the {field} is missing. {named.hint(field)}")
        return named

    def require_renamed(self, seen: Collection[str], origin: str) -> None:
        for field, name in self._renames.items():
            if field not in seen:
                raise OfaxError(f"{origin} has no column {name}. Correct --column {field}={name}.")
