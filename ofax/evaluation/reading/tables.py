"""A user's own table that also holds a system's answers, as `ofax predict` writes one.

There `answer` and `explanation` are the right ones, and `predicted_answer` and
`predicted_explanation` the system's. In a table without those two, the first two are the system's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ofax.common.console import log
from ofax.common.csv_files import field_key
from ofax.errors import OfaxError, naming
from ofax.evaluation.reading.boxes import BoxFormats, with_boxes
from ofax.evaluation.reading.matching import NUMBERED
from ofax.evaluation.reading.programs import NO_ANSWERS, OF_ANSWERS
from ofax.evaluation.reading.said import read_said
from ofax.evaluation.rows import Results, hash_of, make_row
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import ANSWERS, QUESTION, Columns, Remembered, Renames
from ofax.readers.fields.pictures import NAME_SEPARATOR, pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Fields
from ofax.readers.split_names import split_named
from ofax.records import Example
from ofax.results import NO_EXPLANATIONS, NO_REFERENCES, VIEWS
from ofax.tasks import TASKS, get_task

PREDICTED = ("predicted_answer", "predicted_explanation")
TO_SCORE: tuple[str, ...] = (
    *QUESTION,
    *ANSWERS,
    "explanation",
    "id",
    *PREDICTED,
    "predicted_choice",
    "confidence",
)
TO_SCORE += ("evidence", "predicted_evidence")
REPLIES = ("response", "reply", "output", "completion")
"""What other programs call a model's whole reply."""
UNNAMED_TASK = "table"
_HASHED = "sha256:"
_GIVEN_ANSWERS = "The model was given its answers to explain."


def picture_label(image: bytes) -> str:
    """What stands in a table for a picture that has no name."""
    return _HASHED + hash_of([image])


def read_table(
    entries: Sequence[Fields],
    name: str,
    task: str | None,
    renames: Renames,
    box_formats: BoxFormats,
    *,
    has_data: bool,
) -> Results:
    """With data, the table's own right answers are not read."""
    reader = RowReader(TO_SCORE, renames, strict=False)
    table = list(reader.read(entries, name))
    if not reader.used.keys() & PREDICTED:
        reader = RowReader(TO_SCORE, _finding_the_systems(reader, has_data=has_data), strict=False)
        table = list(reader.read(entries, name))
    _require_columns(table[0], reader, name, has_data=has_data)
    rows = []
    ids = _ids(table, has_data=has_data)
    for row, row_id, split in zip(table, ids, _splits(table, has_data=has_data), strict=True):
        asked = _asked(row, row_id, task)
        example = asked if has_data else _with_right_answers(asked, row, reader)
        label = example.file.removeprefix(_HASHED) if example.file.startswith(_HASHED) else None
        made = make_row(example, read_said(row, row_id))
        made = with_boxes(made, row, box_formats, has_data=has_data)
        rows.append(replace(made, picture=label, split=split, origin=row.origin))
    unusable = [row.origin for row in rows if row.said.confidence is None]
    if unusable and any(row.one("confidence") for row in table):
        log.warning(
            f"{unusable[0]}: the confidence is no number from 0 to 1, so there are no figures on "
            "confidence."
        )
    withheld = {}
    if "predicted_answer" not in reader.used:
        withheld = dict.fromkeys(OF_ANSWERS, NO_ANSWERS)
    elif any(row.one("given_answer") for row in table):
        withheld = dict.fromkeys(OF_ANSWERS, _GIVEN_ANSWERS)
    if "predicted_explanation" not in reader.used and not any(row.said.explanation for row in rows):
        withheld |= dict.fromkeys(VIEWS, NO_EXPLANATIONS)
    elif not has_data and "explanation" not in reader.used:
        withheld |= dict.fromkeys(VIEWS, NO_REFERENCES)
    return Results(rows, withheld)


def asking_columns(first: Fields, stated: Renames, sharded_with: Iterable[Remembered]) -> Renames:
    """Guessing goes by the question, so a column that plainly holds it is not passed over."""
    for remembered in sharded_with:
        columns = Columns(stated, TO_SCORE, ())
        asked = {field: names for field, names in remembered.column.items() if field in QUESTION}
        columns.remembered = Remembered(asked, [])
        if len(taught := columns.among(tuple(first.values)).stated.column) > len(stated):
            return taught
    row = RowReader(TO_SCORE, stated, strict=False).row(first)
    asking = [name for name, cell in row.other_cells(TO_SCORE).items() if str(cell).endswith("?")]
    is_found = "question" not in row.headers and len(asking) == 1
    return {**stated, "question": asking} if is_found else stated


def _finding_the_systems(reader: RowReader, *, has_data: bool) -> Renames:
    """For a table in which no column is called a prediction."""
    replies = [name for name in reader.unused if field_key(name) in REPLIES]
    if len(replies) == 1 and ("answer" in reader.used or has_data):
        return {**reader.renames, "predicted_answer": replies}
    if not has_data:
        return reader.renames
    said = ("explanation", "evidence")
    own = (field for field in ("answer", *said) if field in reader.used)
    others = {f: v for f, v in reader.renames.items() if f not in (*ANSWERS, *said)}
    return others | {f"predicted_{field}": reader.used[field] for field in own}


def _splits(table: Sequence[TableRow], *, has_data: bool) -> list[str | None]:
    """From the column split, or else from any other that names several splits."""
    if any("split" in row.headers for row in table):
        cells = [row.one("split") for row in table]
    else:
        columns = ([_text_in(row, name) for row in table] for name in table[0].raw.values)
        cells = next(filter(_names_splits, columns), [""] * len(table))
    splits = list(map(split_named, cells))
    if any(splits) and not all(splits) and not has_data:
        raise OfaxError(
            f"{table[splits.index(None)].origin}: the split is none of train, val and test, as "
            "other rows' are. Correct it, or give --data."
        )
    return splits


def _text_in(row: TableRow, column: str) -> str:
    """Empty for any other cell, such as a picture's bytes."""
    cell = row.raw.get(column)
    return cell if isinstance(cell, str) else ""


def _names_splits(cells: Sequence[str]) -> bool:
    """An answer may be "train" now and then, but most of a column's cells are not."""
    splits = [split for split in map(split_named, cells) if split]
    return len(set(splits)) > 1 and 2 * len(splits) > len(cells)


def _require_columns(first: TableRow, reader: RowReader, name: str, *, has_data: bool) -> None:
    used = reader.used.keys()
    if has_data:
        needed = [] if first.one("id") or first.alias() else ["image", "question"]
        if lacking := [field for field in needed if field not in used]:
            raise OfaxError(
                f"{first.origin}: without an id, a row is found by its picture and question, and "
                f"the {lacking[0]} is missing. {first.hint(lacking[0])}"
            )
        if not used & PREDICTED:
            raise OfaxError(f"{first.origin}: the answer is missing. {first.hint('answer')}")
    elif not any({field, f"predicted_{field}"} <= used for field in ("answer", "explanation")):
        raise OfaxError(
            f"{name} lacks the right answers. Give --data the shards that have them. Or if it "
            "holds both them and a system's, say which is which, with --column answer=NAME and "
            "--column predicted_answer=NAME."
        )
    elif "image" not in used:
        log.warning(
            f"{name} has no column image, so intervals and thresholds take each row for a "
            "picture of its own. If rows share pictures, give --column image=NAME."
        )


def _ids(table: Sequence[TableRow], *, has_data: bool) -> list[str]:
    """The data can tell apart rows that share an id."""
    ids = [row.one("id") or row.alias() or "" for row in table]
    if not has_data and len(set(ids)) < len(ids):
        ids = [""] * len(ids)
    width = len(str(len(ids)))
    return [own or f"{NUMBERED}{number:0{width}}" for number, own in enumerate(ids, 1)]


def _asked(row: TableRow, row_id: str, task: str | None) -> Example:
    own = row.one("task").lower()
    labels = (picture_label(each.data) if each.data else each.name for each in pictures_in(row))
    return Example(
        row_id,
        get_task(own if own in TASKS else task or UNNAMED_TASK).name,
        row.one("question"),
        choices=row.choices(),
        file=NAME_SEPARATOR.join(labels),
        columns=row.other_cells(TO_SCORE),
        typed=True,
        context=row.one("context"),
    )


def _with_right_answers(asked: Example, row: TableRow, reader: RowReader) -> Example:
    answers = list(reader.answers(row))
    with naming(row.origin):
        if (task := get_task(asked.task)).published:
            answers = [task.given(asked, answer) for answer in answers]
    return replace(asked, answers=dict.fromkeys(answers, 1.0), explanations=row.explanations())
