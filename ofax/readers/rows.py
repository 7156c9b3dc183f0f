"""What readers take in and hand out: checked fields, and examples that know their origin."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ofax.common.text import plain, read_json, read_json_lines, read_json_object
from ofax.errors import OfaxError
from ofax.records import Example

if TYPE_CHECKING:
    from ofax.readers.fields.evidence import StatedEvidence

T = TypeVar("T")

UNSPLIT = ""
"""The split of a row that sharding is to assign, by its image."""
OUTDATED_EXPLANATION = "outdated_explanation"
"""The column that keeps a reason for an answer that has since been corrected."""
MAX_CHARACTERS = 100_000


@dataclass(frozen=True)
class Row:
    """An example whose image has been named but not yet read."""

    split: str
    example: Example
    image_name: str | tuple[str, ...]
    """A tuple for a row that has several pictures, or none."""
    origin: str
    id_within_split: bool = False
    """Another split may use the same id."""
    one_of_several: bool = False
    """Other rows with this id hold the question's other answers."""
    may_share_id: bool = False
    """Other rows with this id are other questions. Each then gets an id of its own."""
    alias: str | None = None
    """The user's id for a row whose own is a hash. It is stored, but the hash is fingerprinted."""
    chat: str | None = None
    """Rows of one chat quote each other, so they fall in one split."""
    fields: frozenset[str] | None = None
    """Those that its table has a column for. None for a published layout."""
    evidence: "StatedEvidence | None" = None
    """Sharding gives it to the example, once it knows the picture's size."""
    is_models_evidence: bool = False
    """A person has only accepted it."""


@dataclass(frozen=True)
class Dropped:
    """A sound row that cannot be used. Sharding counts these and says why."""

    reason: str


class Fields:
    """One raw row. Asking for a field checks it, and a mistake names file, row and field."""

    def __init__(self, values: Any, origin: str) -> None:
        if not isinstance(values, Mapping):
            raise OfaxError(f"{origin}: expected an object with named fields, not {values!r:.60}.")
        self.values, self.origin = values, origin

    def refuse(self, name: str, expected: str) -> NoReturn:
        found = f"is {self.values[name]!r:.80}" if name in self.values else "is missing"
        if (
            isinstance(self.get(name), str)
            and len(self.get(name)) > MAX_CHARACTERS
            and name != "image"
        ):
            expected = f"at most {MAX_CHARACTERS:,} characters long"
        raise OfaxError(f"{self.origin}: {name} {found}. It must be {expected}.")

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def text(self, name: str) -> str:
        value = self.get(name)
        if not is_text(value) or not value.strip():
            self.refuse(name, "a text that is not empty")
        return plain(value).strip()

    def id(self, name: str) -> str:
        value = self.get(name)
        if is_number(value) and value == int(value):
            return str(int(value))
        return self.text(name)

    def texts(self, name: str) -> tuple[str, ...]:
        value = self.get(name)
        values = [value] if isinstance(value, str) else value
        if not isinstance(values, list) or not all(map(is_text, values)):
            self.refuse(name, "a list of texts")
        return tuple(plain(text).strip() for text in values)

    def index(self, name: str, count: int) -> int:
        value = self.get(name)
        if not is_number(value) or value not in range(count):
            self.refuse(name, f"a whole number from 0 to {count - 1}")
        return int(value)


def is_text(value: Any) -> bool:
    """JSON can spell half of a surrogate pair, which is no character and cannot be stored."""
    return (
        isinstance(value, str)
        and len(value) <= MAX_CHARACTERS
        and (value.isascii() or not any("\ud800" <= character <= "\udfff" for character in value))
    )


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def json_rows(path: Path) -> Iterator[Fields]:
    rows = read_json(path)
    if not isinstance(rows, list):
        raise OfaxError(f"{path} must hold a JSON list of rows. See docs/data.md for the layout.")
    for number, row in enumerate(rows, 1):
        yield Fields(row, f"{path}, row {number}")


def json_line_rows(path: Path) -> Iterator[Fields]:
    for number, row in read_json_lines(path):
        yield Fields(row, f"{path}, line {number}")


def keyed_rows(path: Path) -> Iterator[tuple[str, Fields]]:
    for key, row in read_json_object(path).items():
        yield Fields({"key": key}, str(path)).text("key"), Fields(row, f"{path}, row {key}")


def at_least_one(rows: Iterable[T], path: object) -> Iterator[T]:
    """A split's file without rows is a failed download or export, not an absent split."""
    empty = True
    for row in rows:
        empty = False
        yield row
    if empty:
        raise OfaxError(f"{path} holds no rows. Fetch it again, or remove it.")
