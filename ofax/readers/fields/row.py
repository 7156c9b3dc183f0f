"""One row of a user's table, by its fields. A cell is checked only when a job asks for it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ofax.common.csv_files import as_written, field_key
from ofax.errors import OfaxError
from ofax.readers.fields.cells import as_json, looks_like_list, parse_written, plain_value, spelt
from ofax.readers.rows import Fields, is_number, is_text
from ofax.readers.tables.replies import divide, is_tagged
from ofax.readers.tables.workbooks import SheetCell
from ofax.records import Box, Example, checked_box
from ofax.tasks.own import visible

_SHEET_ERROR = re.compile(r"\s*#(N/A|NULL!|DIV/0!|VALUE!|REF!|NAME\?|NUM!|SPILL!|CALC!)\s*")
_MEND_THE_CELL = "Correct it in the spreadsheet, or empty the cell, and save the file again."

Note = Callable[[str, str], None]
"""Takes a kind of oddity and a warning, and shows only the first warning of each kind."""


class TableRow(Fields):
    def __init__(self, raw: Fields, headers: Mapping[str, Sequence[Any]], note: Note) -> None:
        """`headers` gives each field's column, or its several columns."""
        cells = {field: [raw.values[name] for name in names] for field, names in headers.items()}
        super().__init__({f: own if own[1:] else own[0] for f, own in cells.items()}, raw.origin)
        self.raw = raw
        self.headers = headers
        self.note = note

    def get(self, name: str) -> Any:
        cell = self.values.get(name)
        for each in cell if isinstance(cell, list) else [cell]:
            self._check(each, name)
        if name == "id" and isinstance(cell, SheetCell):
            return cell.stored
        return plain_value(cell)

    def _check(self, cell: Any, field: str) -> None:
        if isinstance(cell, str) and _SHEET_ERROR.fullmatch(cell) and "predicted" not in field:
            raise OfaxError(f"{self.origin}: the {field} is the error {cell}. {_MEND_THE_CELL}")
        if isinstance(cell, SheetCell) and cell.problem:
            raise OfaxError(f"{self.origin}: {cell.address} holds {cell.problem}. {_MEND_THE_CELL}")
        if isinstance(cell, SheetCell) and cell.unknown_format and field != "confidence":
            self.note(
                f"{field} as {cell.unknown_format}",
                f"{self.origin}: {cell.address} has the format {cell.unknown_format}, and is read "
                f"as {spelt(cell.stored)}. If the {field} should read as it is shown, store it as "
                "text.",
            )

    def taking(self, field: str) -> "TableRow":
        """With the column of the field's own name, if it has one and no other was named."""
        if field in self.headers or field not in self.raw.values:
            return self
        return TableRow(self.raw, {**self.headers, field: [field]}, self.note)

    def header(self, field: str) -> str:
        return as_written(self.headers[field][0])

    def hint(self, field: str) -> str:
        found = ", ".join(map(str, self.raw.values))
        return f"The fields are {found}. Say which is the {field} with --column {field}=NAME."

    def written(self, field: str) -> Any:
        """The cell's value, which may be a list that was written as text."""
        value = self.get(field)
        if not looks_like_list(value):
            return value
        parsed = parse_written(self.text(field))
        if parsed is None:
            self.refuse(field, 'a whole list, like ["two", "2"]')
        return parsed

    def _words(self, field: str, items: Any) -> tuple[str, ...]:
        """Each item as a text, which is empty for a blank one."""
        items = items if isinstance(items, list) else [items]
        words = ["" if item is None else spelt(item) for item in items]
        return Fields({field: words}, self.origin).texts(field)

    def several(self, field: str) -> tuple[str, ...]:
        return tuple(filter(None, self._words(field, self.written(field))))

    def one(self, field: str) -> str:
        """Even a list is one text here. An empty cell gives an empty one."""
        value = self.get(field)
        if isinstance(value, list):
            value = json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, Mapping) or not is_text("" if value is None else spelt(value)):
            self.refuse(field, "a text")
        return self._words(field, value)[0]

    def question(self) -> str:
        if "question" not in self.headers:
            raise OfaxError(f"{self.origin}: the question is missing. {self.hint('question')}")
        return self.text("question")

    def places(self) -> tuple[str, ...]:
        """The choices as they stand in the row, with any blank ones, which count as places."""
        value = self.written("choices")
        if isinstance(value, Mapping) and all(len(str(label)) == 1 for label in value):
            value = [value[label] for label in sorted(value)]  # {"A": "teal", "B": "pink"}
        if isinstance(value, str):
            value = value.strip().strip("|").split("|")
        places = self._words("choices", value)
        return places if any(places) else ()

    def choices(self) -> tuple[str, ...]:
        choices = tuple(filter(None, self.places()))
        if len(set(map(visible, choices))) < len(set(choices)):
            self.refuse("choices", "texts that differ in more than their spacing")
        return choices

    def explanations(self, field: str = "explanation") -> tuple[str, ...]:
        value = self.written(field)
        if isinstance(value, list):
            value = [
                part for item in value for part in (item if isinstance(item, list) else [item])
            ]
            if any(map(is_text, value)) and any(isinstance(item, float) for item in value):
                self.note(
                    "scored explanations",
                    f"{self.origin}: a number stands beside the {field}. Such numbers are taken "
                    "for scores, and left out.",
                )
                value = [item for item in value if not is_number(item)]
        texts = tuple(filter(None, self._words(field, value)))
        if not texts and field == "explanation" and (tagged := self.tagged_reply("answer")):
            texts = tuple(filter(None, tagged[1:]))
        return tuple(re.sub(r"(?i)^because\s+", "", text) for text in texts)

    def tagged_reply(self, field: str) -> tuple[str, str] | None:
        """The answer and the reasoning, of a cell with tags such as <think> and <answer>."""
        value = self.get(field)
        return divide(self.text(field)) if is_text(value) and is_tagged(value) else None

    def boxes(self) -> dict[str, Box]:
        value = self.get("boxes") or {}
        named = parse_written(value) if isinstance(value, str) else value
        if not isinstance(named, Mapping):
            self.refuse("boxes", 'named boxes in pixels, like {"dog0": [10, 20, 110, 220]}')
        if not named:
            return {}
        texts = " ".join([self.question(), *self.choices(), *self.explanations()])
        try:  # Parquet gives every row every name, with None where it has no such box.
            return {
                name: checked_box(name, box, texts)
                for name, box in sorted(named.items())
                if box is not None
            }
        except OfaxError as error:
            raise OfaxError(f"{self.origin}: {error}") from None

    def asked(self, task: str) -> Example:
        """What a model gets of the row, apart from its picture."""
        return Example(
            "",
            task,
            self.question(),
            choices=self.choices(),
            boxes=self.boxes(),
            typed=True,
            context=self.one("context"),
        )

    def own_id(self) -> str | None:
        return self.id("id") if "id" in self.headers else None

    def alias(self) -> str | None:
        """The user's own id, in a table that has no `id`."""
        names = [name for name in self.raw.values if field_key(str(name)) == "questionid"]
        if "id" in self.headers or not names:
            return None
        value = plain_value(self.raw.values[names[0]])
        usable = is_text(value) or (is_number(value) and value == int(value))
        return Fields({"id": value}, self.origin).id("id") if usable else None

    def other_cells(self, fields: Sequence[str]) -> dict[str, Any]:
        """Those that none of `fields` took, apart from empty ones under no header."""
        taken = {name for field in fields for name in self.headers.get(field, ())}
        return {
            str(name): as_json(cell)
            for name, cell in self.raw.values.items()
            if name not in taken and (as_written(name) or plain_value(cell) is not None)
        }
