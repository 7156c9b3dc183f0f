"""One row of a user's table, by its fields. A cell is checked only when a job asks for it."""

import copy
import functools
import json
import re
import string
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ofax.common.csv_files import as_written, field_key
from ofax.errors import OfaxError, naming
from ofax.readers.fields.cells import as_json, looks_like_list, parse_written, plain_value, spelt
from ofax.readers.fields.evidence import StatedEvidence, read_evidence
from ofax.readers.reviewed import REVIEW_OF
from ofax.readers.rows import Fields, is_number, is_text
from ofax.readers.tables.label_studio import Annotation
from ofax.readers.tables.workbooks.sheet import SheetCell
from ofax.records import Box, Example, checked_box
from ofax.replies.forgiving import is_tagged, read_any
from ofax.tasks.spelling import visible

_SHEET_ERROR = re.compile(r"\s*#(N/A|NULL!|DIV/0!|VALUE!|REF!|NAME\?|NUM!|SPILL!|CALC!)\s*")
_MEND_THE_CELL = "Correct it in the spreadsheet, or empty the cell, and save the file again."


class TableRow(Fields):
    def __init__(
        self, raw: Fields, headers: Mapping[str, Sequence[Any]], ignored: Collection[Any] = ()
    ) -> None:
        """`headers` gives each field's column, or its several columns."""
        cells = {field: [raw.values[name] for name in names] for field, names in headers.items()}
        super().__init__({f: own if own[1:] else own[0] for f, own in cells.items()}, raw.origin)
        self.raw = raw
        self.headers = headers
        self.ignored = ignored

    def get(self, name: str) -> Any:
        cell = self.values.get(name)
        if name in ("id", "confidence") and isinstance(cell, SheetCell) and is_number(cell.stored):
            return cell.stored
        for each in cell if isinstance(cell, list) else [cell]:
            self._check(each, name)
        return plain_value(cell)

    def _check(self, cell: Any, field: str) -> None:
        if isinstance(cell, str) and _SHEET_ERROR.fullmatch(cell) and "predicted" not in field:
            raise OfaxError(f"{self.origin}: the {field} is the error {cell}. {_MEND_THE_CELL}")
        if isinstance(cell, SheetCell) and cell.problem:
            raise OfaxError(f"{self.origin}: {cell.address} {cell.problem}")

    @property
    def is_reviewed(self) -> bool:
        return REVIEW_OF in self.raw.values

    def without(self, field: str) -> "TableRow":
        """Its column is then one of the other cells."""
        headers = {name: columns for name, columns in self.headers.items() if name != field}
        return TableRow(self.raw, headers, self.ignored)

    def adding(self, field: str, value: Any) -> "TableRow":
        """With that cell for a field. A column that holds something else stays as it is."""
        name = self.headers.get(field, [field])[0]
        while plain_value(self.raw.values.get(name)) not in (None, [], value):
            name = f"asked_{name}"
        raw = copy.copy(self.raw)
        raw.values = {**raw.values, name: value}
        return TableRow(raw, {**self.headers, field: [name]}, self.ignored)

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

    def choice_labels(self) -> list[str]:
        """Of choices such as {"A": "teal", "C": "pink"}: each label up to the last, as A, B, C."""
        value = self._labelled_choices()
        labels = {str(label).upper() for label in value}
        for series in (string.ascii_uppercase, string.digits[1:], string.digits):
            if labels and labels <= set(series):
                return list(series[: series.index(max(labels)) + 1])
        return []

    def _labelled_choices(self) -> Mapping[Any, Any]:
        value = self.get("choices")
        if isinstance(value, str) and value.lstrip().startswith("{"):
            value = parse_written(value)
        return value if isinstance(value, Mapping) else {}

    @functools.cached_property
    def places(self) -> tuple[str, ...]:
        """The choices as they stand in the row, with any blank ones, which count as places."""
        value = self.written("choices")
        if labels := self.choice_labels():
            texts = {str(label).upper(): text for label, text in self._labelled_choices().items()}
            value = list(map(texts.get, labels))
        elif isinstance(value, str):
            framed = re.fullmatch(r"\s*\|(.*)\|\s*", value, re.DOTALL)  # As in a Markdown table.
            value = (framed[1] if framed else value).split("|")
        places = self._words("choices", value)
        return places if any(places) else ()

    def choices(self) -> tuple[str, ...]:
        choices = tuple(filter(None, self.places))
        if len(set(map(visible, choices))) < len(set(choices)):
            self.refuse("choices", "texts that differ in more than their spacing")
        return choices

    def _explanations_and_scores(self, field: str) -> tuple[Any, list[float]]:
        """Some datasets give each explanation with a score, as ["it is red", 0.9]."""
        value = self.written(field)
        if not isinstance(value, list):
            return value, []
        parts = [part for item in value for part in (item if isinstance(item, list) else [item])]
        if any(map(is_text, parts)) and any(isinstance(part, float) for part in parts):
            return [part for part in parts if not is_number(part)], list(filter(is_number, parts))
        return parts, []

    def explanation_scores(self) -> list[float]:
        return self._explanations_and_scores("explanation")[1]

    def explanations(self, field: str = "explanation") -> tuple[str, ...]:
        value, _ = self._explanations_and_scores(field)
        texts = tuple(filter(None, self._words(field, value)))
        if not texts and field == "explanation" and (tagged := self.tagged_reply("answer")):
            texts = tuple(filter(None, tagged[1:]))
        return tuple(re.sub(r"(?i)^because\s+", "", text) for text in texts)

    def tagged_reply(self, field: str) -> tuple[str, str] | None:
        """The answer and the reasoning, of a cell with tags such as <think> and <answer>."""
        value = self.get(field)
        return read_any(self.text(field)) if is_text(value) and is_tagged(value) else None

    def boxes(self) -> dict[str, Box]:
        value = self.get("boxes") or {}
        named = parse_written(value) if isinstance(value, str) else value
        if not isinstance(named, Mapping):
            self.refuse("boxes", 'named boxes in pixels, like {"dog0": [10, 20, 110, 220]}')
        if not named:
            return {}
        texts = " ".join([self.question(), *self.choices(), *self.explanations()])
        # Parquet gives every row every name, with None where it has no such box.
        with naming(self.origin):
            return {
                name: checked_box(name, box, texts)
                for name, box in sorted(named.items())
                if box is not None
            }

    def evidence(self, box_format: str | None, field: str = "evidence") -> StatedEvidence | None:
        cell = self.get(field)
        box_format = "corners" if self.is_reviewed else box_format
        with naming(self.origin):
            if isinstance(self.raw, Annotation) and self.headers.get(field) == [self.raw.column]:
                return read_evidence(self.raw.boxes(), None)
            return read_evidence(cell, box_format, is_said=field == "predicted_evidence")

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
            instruction=self.one("instruction"),
        )

    def own_id(self) -> str | None:
        return self.id("id") if "id" in self.headers else None

    def alias(self) -> str | None:
        """The user's own id, in a table that has no `id`."""
        names = [name for name in self.raw.values if field_key(str(name)) == "questionid"]
        if "id" in self.headers or not names or names[0] in self.ignored:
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
