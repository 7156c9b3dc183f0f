"""The one reader of a user's rows: which column is which field, and what each cell means.

`shard`, `predict`, `score`, `ask`, `ask_many`, the server and the MLflow model all go through it.
So a row means the same to each of them. Every cell is used as it looks, or is kept and named, or
stops the job.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from ofax.common.csv_files import Columns as Required
from ofax.common.csv_files import as_written
from ofax.common.text import check_nesting
from ofax.errors import OfaxError
from ofax.readers.fields.answers import AnswerReader, NoneOfTheChoices
from ofax.readers.fields.cells import is_measurement, plain_value
from ofax.readers.fields.columns import ANSWERS, Columns, Renames, choice_columns
from ofax.readers.fields.pictures import listed_pictures
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Fields
from ofax.readers.tables.chats import has_turns, turns
from ofax.readers.tables.label_studio import Annotation, annotations

_OF_A_CHAT = ("image", "context", "question", "choices", "boxes", "explanation", "id")


class RowReader:
    def __init__(
        self,
        fields: Sequence[str],
        renames: Renames | None = None,
        *,
        ignored: Collection[str] = (),
        strict: bool = True,
        optional_pictures: bool = False,
        box_format: str | None = None,
    ) -> None:
        """`fields` are those that the job uses, and `ignored` columns are none of them. Where two
        columns could be one field, a strict reader refuses, and another takes the one with the
        field's own name.
        """
        self.fields = fields
        self.renames = renames or {}
        self.optional_pictures = optional_pictures
        self.box_format = box_format
        self.columns = Columns(self.renames, fields, ignored)
        self._strict = strict
        self._lettered_are_choices: bool | None = None
        self.answers = AnswerReader()
        self.used: dict[str, list[str]] = {}
        """Each field's columns, over all the rows so far."""
        self.unused: list[str] = []
        """The other columns that held anything."""

    def required(self, *fields: str) -> Required:
        """The columns by which to know a header."""
        needed = (field for field in fields if field != "image" or not self.optional_pictures)
        remembered = self.columns.remembered.column
        return {f: [*self.columns.spellings(f), *remembered.get(f, ())] for f in needed}

    def read(self, rows: Iterable[Fields], table_name: str) -> Iterator[TableRow]:
        """One table's rows. A chat gives one for each of its questions."""
        self.answers = AnswerReader()
        self._lettered_are_choices = None
        names: set[Any] = set()
        for raw in annotations(rows):
            check_nesting(raw.values, raw.origin)
            for flat in self._flattened(raw):
                names.update(flat.values)
                yield self.row(flat)
        if names:
            self.columns.require_renamed(names, table_name)

    def _flattened(self, raw: Fields) -> Iterable[Fields]:
        if not has_turns(raw.values):
            return [raw]
        known = self.columns_of(raw)
        found = known.identify(tuple(raw.values))
        if "question" in found and as_written(found["question"][0]) != "text":
            return [raw]
        columns = {field: known.place_for(field, found) for field in _OF_A_CHAT}
        columns["question"] = known.place_for("question", {})
        answer = next((field for field in ANSWERS if field in found), "answer_text")
        columns["answer"] = known.place_for(answer, found)
        if len(found.get("image", ())) > 1:
            return turns(raw, columns, None)
        cell = raw.get(columns["image"])
        in_messages = has_turns({columns["image"]: cell})
        pictures = [] if in_messages else [p for p in listed_pictures(cell) if p is not None]
        return turns(raw, columns, pictures)

    def columns_of(self, raw: Fields) -> Columns:
        return self.columns.among(tuple(raw.values))

    def row(self, raw: Fields) -> TableRow:
        columns = self.columns_of(raw)
        found = columns.identify(tuple(raw.values))
        if self._strict and (field := columns.rivals(found)):
            first, second = map(as_written, found[field][:2])
            raise OfaxError(
                f"{raw.origin}: both {first} and {second} could be the {field}. "
                f"Remove or rename one, or give --column {field}=NAME."
            )
        headers = {
            field: names if columns.is_renamed(field) else [_first_filled(raw, names)]
            for field, names in found.items()
        }
        ignored = list(filter(columns.is_ignored, raw.values))
        if "choices" not in headers:
            headers |= self._lettered_choices(raw, headers, ignored)
        if isinstance(raw, Annotation) and raw.column not in ignored:
            headers.setdefault("evidence", [raw.column])
        row = TableRow(raw, headers, ignored)
        self._record(row)
        return row

    def _lettered_choices(
        self, raw: Fields, headers: dict[str, list[Any]], ignored: Collection[Any]
    ) -> dict[str, list[Any]]:
        """Columns A, B, ... are the choices, unless they are numbers beside an answer in words."""
        taken = {*ignored, *(name for names in headers.values() for name in names)}
        lettered = choice_columns(tuple(name for name in raw.values if name not in taken))
        if not lettered:
            return {}
        if self._lettered_are_choices is None:
            self._lettered_are_choices = True
            try:
                AnswerReader()(TableRow(raw, headers | {"choices": lettered}))
            except NoneOfTheChoices:
                answer = TableRow(raw, headers).get("answer")
                numbers = all(is_measurement(raw.values[name]) for name in lettered)
                self._lettered_are_choices = not numbers or is_measurement(answer)
            except OfaxError:
                pass  # A job that needs the answer names this.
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


def _first_filled(raw: Fields, names: Sequence[Any]) -> Any:
    if len(names) == 1:
        return names[0]
    return next((name for name in names if plain_value(raw.values[name]) is not None), names[0])


def describe_columns(used: Mapping[str, Sequence[str]], unused: Sequence[str]) -> str:
    """Which column became which field, and which the model never sees."""
    pairs = ", ".join(f"{field}={'+'.join(names)}" for field, names in used.items())
    if not unused:
        return f"Columns: {pairs}"
    return f"Columns: {pairs}\nKept, but never shown to the model: {', '.join(unused):.2000}"
