"""Reads a table by the columns that a model was trained on."""

import copy

from ofax.common.csv_files import Columns as Required
from ofax.common.csv_files import field_key
from ofax.models.lessons import Lesson
from ofax.models.traits import Traits
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import EARLIER_TURNS, TO_ASK, Columns, Remembered
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Fields
from ofax.readers.tables.chats import Turn


class TaughtColumns(RowReader):
    """Each of a model's tasks may have had its own columns. A row is read by those that suit it."""

    def remember(self, traits: Traits, stated_task: str | None) -> None:
        self._lessons = traits.lessons
        self._stated_task = stated_task
        self._by_task = {}
        for task in traits.trained_tasks if traits.lessons else ():
            lesson = traits.lessons.get(task, Lesson())
            hidden = [*lesson.ignore_column]
            if not lesson.inputs.context and ["context"] not in lesson.column.values():
                hidden.append("context")
            self._by_task[task] = Columns(self.renames, TO_ASK, self.columns.ignored.values())
            self._by_task[task].remembered = Remembered(lesson.column, hidden)

    def required(self, *fields: str) -> Required:
        required = {field: list(names) for field, names in super().required(*fields).items()}
        for field, names in required.items():
            names += (name for own in self._lessons.values() for name in own.column.get(field, ()))
        return required

    def row(self, raw: Fields) -> TableRow:
        """A chat keeps its earlier turns where a column `context` is hidden. A column of pictures
        that a row lacks is a blank one, which only the last may be.
        """
        row = super().row(raw)
        if isinstance(raw, Turn) and raw.follows and "context" in row.ignored:
            raw = copy.copy(raw)
            raw.values = {EARLIER_TURNS if n == "context" else n: c for n, c in raw.values.items()}
            row = super().row(raw)
        if "image" in row.headers:
            return row
        present = set(map(field_key, map(str, raw.values)))
        for lesson in self._lessons.values():
            columns = lesson.column.get("image", ())
            lacking = [name for name in columns if field_key(name) not in present]
            if 0 < len(lacking) < len(columns):
                filled = Fields({**raw.values, **dict.fromkeys(lacking)}, raw.origin)
                return _without_last_blanks(super().row(filled), raw)
        return row

    def columns_of(self, raw: Fields) -> Columns:
        if not self._by_task:
            return super().columns_of(raw)
        task = max(self._by_task, key=lambda task: self._merit(task, raw))
        names = tuple(raw.values)
        plain = super().columns_of(raw)
        taught = self._by_task[task].among(names)
        # Where the row lacks the model's columns, `image` and `text` have their usual meaning.
        lost = plain.identify(names).keys() - taught.identify(names).keys()
        has_own = any(map(taught.is_renamed, ("image", "question")))
        return plain if "image" in lost or ("question" in lost and not has_own) else taught

    def _merit(self, task: str, raw: Fields) -> tuple[int, ...]:
        if len(self._by_task) == 1:
            return ()
        columns = self._by_task[task].among(tuple(raw.values))
        found = columns.identify(tuple(raw.values))
        row = TableRow(raw, {field: names[:1] for field, names in found.items()})
        lesson = self._lessons.get(task, Lesson())
        return (
            row.one("task").lower() == task,
            self._stated_task == task,
            lesson.known(row.one("question")) is not None,
            sum(len(names) for field, names in found.items() if columns.is_renamed(field)),
            lesson.inputs.context,  # In doubt, a context is not hidden.
        )


def _without_last_blanks(filled: TableRow, raw: Fields) -> TableRow:
    """So that no message and no output names a column of pictures that the table lacks."""
    columns = list(filled.headers.get("image", ()))
    present = [name for name in columns if name in raw.values]
    if not present or present != columns[: len(present)]:
        return filled
    return TableRow(raw, {**filled.headers, "image": present}, filled.ignored)
