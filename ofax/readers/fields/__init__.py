"""The one reader of a user's rows: which column is which field, and what each cell means.

`shard`, `predict`, `score`, `ask`, `ask_many`, the server and the MLflow model all go through it.
So a row means the same to each of them.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ofax.common.console import log
from ofax.common.csv_files import Columns as Required
from ofax.common.csv_files import as_written
from ofax.errors import OfaxError
from ofax.readers.fields.answers import AnswerReader, NoneOfTheChoices
from ofax.readers.fields.cells import plain_value
from ofax.readers.fields.columns import ANSWERS, Columns, Renames, choice_columns
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Dropped, Fields
from ofax.readers.tables.chats import has_turns, turns
from ofax.records import MAX_PICTURES

_LIKE_CONTEXT = re.compile(r"context|hint|passage|background", re.IGNORECASE)
_LIKE_A_PICTURE = re.compile(
    r"(image|photo|picture|img)(?![ _-]?(id|url|size|width|height))", re.IGNORECASE
)


class RowReader:
    def __init__(
        self,
        fields: Sequence[str],
        renames: Renames | None = None,
        *,
        strict: bool = True,
        optional_pictures: bool = False,
    ) -> None:
        """`fields` are those that the job uses. Where two columns could be one of them, a strict
        reader refuses, and another takes the one with the field's own name.
        """
        self.fields = fields
        self.renames = renames or {}
        self.optional_pictures = optional_pictures
        self._columns = Columns(self.renames, fields)
        self._strict = strict
        self._noted: set[str] = set()
        self._lettered_are_choices: bool | None = None
        self.answers = AnswerReader()
        self.used: dict[str, list[str]] = {}
        """Each field's columns, over all the rows so far."""
        self.unused: list[str] = []
        """The other columns that held anything."""

    def required(self, *fields: str) -> Required:
        """The columns by which to know a header."""
        needed = (field for field in fields if field != "image" or not self.optional_pictures)
        return {field: self._columns.spellings(field) for field in needed}

    def read(self, rows: Iterable[Fields], table_name: str) -> Iterator[TableRow | Dropped]:
        """One table's rows. A chat gives one for each of its questions."""
        self.answers = AnswerReader()
        self._lettered_are_choices = None
        names: set[Any] = set()
        for raw in rows:
            for flat in self._flattened(raw):
                if isinstance(flat, Dropped):
                    yield flat
                else:
                    names.update(flat.values)
                    yield self.row(flat)
        if names:
            self._columns.require_renamed(names, table_name)

    def _flattened(self, raw: Fields) -> Iterable[Fields | Dropped]:
        if not has_turns(raw.values):
            return [raw]
        found = self._columns.identify(tuple(raw.values))
        if "question" in found and as_written(found["question"][0]) != "text":
            return [raw]
        column = found["image"][0] if "image" in found else None
        in_messages = isinstance(raw.get(column or ""), list) and has_turns(
            {column or "": raw.get(column or "")}
        )
        fewest = 0 if self.optional_pictures else 1
        several = self.optional_pictures or "image" in self.renames
        return turns(
            raw, column, range(fewest, MAX_PICTURES + 1 if several else 2), in_messages=in_messages
        )

    def row(self, raw: Fields) -> TableRow:
        found = self._columns.identify(tuple(raw.values))
        if self._strict and (field := self._columns.rivals(found)):
            first, second = map(as_written, found[field][:2])
            raise OfaxError(
                f"{raw.origin}: both {first} and {second} could be the {field}. "
                f"Remove one, or give --column {field}=NAME."
            )
        headers = {
            field: names if self._columns.is_renamed(field) else [_first_filled(raw, names)]
            for field, names in found.items()
        }
        if "choices" not in headers:
            headers |= self._lettered_choices(raw, headers)
        row = TableRow(raw, headers, self.note)
        self._record(row)
        return row

    def _lettered_choices(self, raw: Fields, headers: dict[str, list[Any]]) -> dict[str, list[Any]]:
        """Columns A, B, ... are the choices, unless the first row's answer is none of them."""
        taken = {name for names in headers.values() for name in names}
        lettered = choice_columns(tuple(name for name in raw.values if name not in taken))
        if not lettered:
            return {}
        if self._lettered_are_choices is None:
            trial = TableRow(raw, headers | {"choices": lettered}, self.note)
            try:
                AnswerReader()(trial)
                self._lettered_are_choices = True
            except OfaxError as error:
                self._lettered_are_choices = not isinstance(error, NoneOfTheChoices)
        return {"choices": lettered} if self._lettered_are_choices else {}

    def _record(self, row: TableRow) -> None:
        taken = set()
        for field in self.fields:
            for name in row.headers.get(field, ()):
                taken.add(name)
                own = self.used.setdefault("answer" if field in ANSWERS else field, [])
                if name not in own:
                    own.append(str(name))
        for name, cell in row.raw.values.items():
            if name not in taken and name not in self.unused and plain_value(cell) is not None:
                self.unused.append(str(name))

    def note(self, kind: str, warning: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            log.warning(warning)


def _first_filled(raw: Fields, names: Sequence[Any]) -> Any:
    if len(names) == 1:
        return names[0]
    return next((name for name in names if plain_value(raw.values[name]) is not None), names[0])


def describe_columns(used: Mapping[str, Sequence[str]], unused: Sequence[str]) -> str:
    """Which column became which field, and which the model never sees."""
    pairs = ", ".join(f"{field}={'+'.join(names)}" for field, names in used.items())
    if not unused:
        return f"Columns: {pairs}"
    lines = [f"Columns: {pairs}", f"Kept, but never shown to the model: {', '.join(unused):.500}"]
    contexts = list(filter(_LIKE_CONTEXT.fullmatch, unused))
    if contexts and "context" not in used:
        lines.append(f"  To have it read {contexts[0]}, give --column context={contexts[0]}")
    pictures = [*used.get("image", ()), *filter(_LIKE_A_PICTURE.search, unused)]
    if len(pictures) > max(len(used.get("image", ())), 1):
        flags = " ".join(f"--column image={name}" for name in pictures[:MAX_PICTURES])
        lines.append(f"  To show it several pictures, give them in their order: {flags}")
    return "\n".join(lines)
