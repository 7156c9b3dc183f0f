"""Reads anyone's results, recognised by content, and joins them to the right answers.

Some formats leave things out. What cannot be computed from a file is withheld, with the reason.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.files import is_run
from ofax.errors import OfaxError
from ofax.evaluation.folder import rows_scored, split_of
from ofax.evaluation.guessing import guessed
from ofax.evaluation.predictions import PREDICTIONS, parse_row, unique
from ofax.evaluation.reading import programs, tables
from ofax.evaluation.reading.boxes import CORNERS, BoxFormats
from ofax.evaluation.reading.joining import Join, Scan
from ofax.evaluation.reading.said import as_meant
from ofax.evaluation.rows import Results, Row
from ofax.readers.fields import RowReader
from ofax.readers.fields.cells import parse_written, plain_value
from ofax.readers.fields.columns import Remembered, Renames
from ofax.readers.rows import Fields
from ofax.readers.tables import find_tables, tables_in_file
from ofax.records import SAID
from ofax.tasks import task_names

_STRUCTURED = {
    "gold_answers",
    "references",
    "answer_counts",
    "choices",
    "columns",
    "format_version",
    "gold_evidence",
    "canvas",
    "guessed_box",
}
_STRUCTURED |= {name for name, kind in SAID.items() if kind is not str}


def read_results(
    source: Path | Iterable[Any],
    scan: Scan | None = None,
    task: str | None = None,
    split: str | None = None,
    renames: Renames | None = None,
    sharded_with: Iterable[Remembered] = (),
    box_formats: BoxFormats = CORNERS,
) -> Results:
    """`source` is a file, an evaluation's or a tested run's folder, or rows in memory.

    A table may have the columns that the data was sharded with.
    """
    name = str(source) if isinstance(source, Path) else "The table"
    entries, splits = _entries(source, renames)
    if not entries:
        raise OfaxError(f"{name} holds no predictions. Check the file.")
    columns = entries[0].values

    def selected(results: Results) -> Results:
        rows = [replace(row, split=row.split or splits.get(row.origin)) for row in results.rows]
        join = Join(rows, scan, split) if scan else None
        rows = join.all_rows() if join else rows
        taught = [row.example for row in rows if row.split == "train"]
        rows = _of_one_split(rows, split, name)
        if taught:
            rows = guessed(rows, lambda task: [each for each in taught if each.task == task])
        return replace(results, rows=rows, absent=join.absent(rows) if join else results.absent)

    if "gold_answers" in columns:
        return selected(_read_stored(entries, source, task))
    if "references" in columns:
        return programs.read_bare(list(map(_as_in_json, entries)))
    if scan and "caption" in columns and "image_id" in columns:
        return programs.divide_captions(selected(programs.read_captions(entries)))
    if "generated_explanation" in columns and not renames:
        return as_meant(selected(programs.read_evil(entries)))
    renames = tables.asking_columns(entries[0], renames or {}, sharded_with)
    table = tables.read_table(entries, name, task, renames, box_formats, has_data=bool(scan))
    return as_meant(_answerable(selected(table)))


def prediction_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    tested = sorted(path.glob(f"eval/*-test/{PREDICTIONS}"))
    if not tested and is_run(path):
        raise OfaxError(
            f"The run {path} has not been tested. Run its command again with --test, or give the "
            "folder that `ofax evaluate` wrote."
        )
    return tested or [path / PREDICTIONS]


def _entries(
    source: Path | Iterable[Any], renames: Renames | None
) -> tuple[list[Fields], dict[str, str | None]]:
    """Also the split of each, by its origin, where sheets or a dataset's parts are named so."""
    reader = RowReader(tables.TO_SCORE, renames)
    spellings = reader.required(*tables.PREDICTED, "answer", "explanation").values()
    required = {
        "answer": [
            *itertools.chain(*spellings),
            *tables.REPLIES,
            "caption",
            "generated_explanation",
        ]
    }
    if isinstance(source, Path):
        found = [t for file in prediction_files(source) for t in tables_in_file(file, required)]
    else:
        found = list(find_tables([source], required))
    if any(table.key == "annotations" for table in found):
        raise OfaxError(
            f"{source} is not a results file: it holds references. docs/evaluation.md lists the "
            "formats."
        )
    named = [(row, table.named_split) for table in found for row in table.rows]
    return [row for row, _ in named], {row.origin: split for row, split in named}


def _read_stored(
    entries: Sequence[Fields], source: Path | Iterable[Any], task: str | None
) -> Results:
    rows = unique(parse_row(_as_in_json(entry)) for entry in entries)
    rows = [row for row in rows if task and row.task in task_names(task)] or rows
    folders: dict[str, Path] = {}
    for file in prediction_files(source) if isinstance(source, Path) else ():
        if file.name == PREDICTIONS:
            folders |= {row.task: file.parent for row in rows if row.origin.startswith(str(file))}
    splits = {task: split_of(folder) for task, folder in folders.items()}
    held = Counter(row.task for row in rows)
    absent = sum(max(rows_scored(out, task) - held[task], 0) for task, out in folders.items())
    rows = [replace(row, split=splits.get(row.task)) for row in rows]
    return Results(rows, folders=folders, absent=absent or None)


def _as_in_json(entry: Fields) -> Fields:
    """A CSV has every value as a text, and a DataFrame has NumPy's."""
    values = {}
    for name, cell in entry.values.items():
        value = plain_value(cell)
        if name in _STRUCTURED and isinstance(value, str):
            parsed = parse_written(value)
            value = value if name == "references" and not isinstance(parsed, list) else parsed
        if isinstance(value, dict):  # Parquet gives every row every key.
            value = {key: plain_value(item) for key, item in value.items() if item is not None}
        values[name] = cell if value is None and name in ("answer", "explanation") else value
    return Fields(values, entry.origin)


def _of_one_split(rows: list[Row], split: str | None, name: str) -> list[Row]:
    """Rows that a model has trained on must never pass for a test."""
    counts = Counter(row.split for row in rows if row.split)
    held = ", ".join(f"{count:,} of {each}" for each, count in counts.items())
    if split is None and len(counts) > 1:
        raise OfaxError(
            f"{name} has rows of several splits: {held}. Say which, as in --split test."
        )
    if split and not counts:
        raise OfaxError(
            f"{name} does not say which of its rows are of {split}. Give --data, or a column split."
        )
    if split and split not in counts:
        raise OfaxError(f"{name} has no rows of {split}, and {held}. Give another --split.")
    return [row for row in rows if split in (None, row.split)]


def _answerable(results: Results) -> Results:
    """A published task would count a table's row without a right answer as wrong."""
    if not any(row.example.answers for row in results.rows):
        withheld = dict.fromkeys(programs.OF_ANSWERS, programs.NO_ANSWERS)
        return replace(results, withheld={**withheld, **results.withheld})
    if results.absent is not None:  # The data's own rows all count.
        return results
    rows = [row for row in results.rows if row.example.answers or not row.labelled]
    if len(rows) < len(results.rows):
        log.warning(
            f"{len(results.rows) - len(rows):,} rows have no right answer, and are left out."
        )
    return replace(results, rows=rows)
