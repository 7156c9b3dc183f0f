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
from ofax.evaluation.predictions import PREDICTIONS, parse_row, unique
from ofax.evaluation.reading import programs, tables
from ofax.evaluation.reading.joining import Join, Scan
from ofax.evaluation.rows import Results, Row
from ofax.readers.fields import RowReader
from ofax.readers.fields.cells import parse_written, plain_value
from ofax.readers.fields.columns import Renames
from ofax.readers.rows import Fields
from ofax.readers.tables import find_tables, tables_in_file
from ofax.records import SAID

_STRUCTURED = {
    "gold_answers",
    "references",
    "answer_counts",
    "choices",
    "columns",
    "format_version",
}
_STRUCTURED |= {name for name, kind in SAID.items() if kind is not str}


def read_results(
    source: Path | Iterable[Any],
    scan: Scan | None = None,
    task: str | None = None,
    split: str | None = None,
    renames: Renames | None = None,
) -> Results:
    """`source` is a file, an evaluation's or a tested run's folder, or rows in memory."""
    name = str(source) if isinstance(source, Path) else "The table"
    entries = _entries(source, renames)
    if not entries:
        raise OfaxError(f"{name} holds no predictions. Check the file.")
    columns = entries[0].values
    if "gold_answers" in columns:
        return _selected(_read_stored(entries, source), scan, split)
    if "references" in columns:
        return programs.read_bare(list(map(_as_in_json, entries)))
    if scan and "caption" in columns and "image_id" in columns:
        results = programs.divide_captions(_selected(programs.read_captions(entries), scan, split))
    elif "generated_explanation" in columns and not renames:
        results = _selected(programs.read_evil(entries), scan, split)
    else:
        table = tables.read_table(entries, name, task, renames or {}, has_data=bool(scan))
        results = _answerable(_selected(table, scan, split))
    return replace(results, rows=list(map(_as_meant, results.rows)))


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


def _entries(source: Path | Iterable[Any], renames: Renames | None) -> list[Fields]:
    reader = RowReader(tables.TO_SCORE, renames)
    spellings = reader.required(*tables.PREDICTED, "answer", "explanation").values()
    required = {"answer": [*itertools.chain(*spellings), "caption", "generated_explanation"]}
    if isinstance(source, Path):
        found = [t for file in prediction_files(source) for t in tables_in_file(file, required)]
    else:
        found = list(find_tables([source], required))
    if any(table.key == "annotations" for table in found):
        raise OfaxError(
            f"{source} is not a results file: it holds references. docs/evaluation.md lists the "
            "formats."
        )
    return [row for table in found for row in table.rows]


def _read_stored(entries: Sequence[Fields], source: Path | Iterable[Any]) -> Results:
    rows = unique(parse_row(_as_in_json(entry)) for entry in entries)
    folders: dict[str, Path] = {}
    for file in prediction_files(source) if isinstance(source, Path) else ():
        if file.name == PREDICTIONS:
            folders |= {row.task: file.parent for row in rows if row.origin.startswith(str(file))}
    return Results(rows, folders=folders)


def _as_in_json(entry: Fields) -> Fields:
    """A CSV has every value as a text, and a DataFrame has NumPy's."""
    values = {}
    for name, cell in entry.values.items():
        value = plain_value(cell)
        if name in _STRUCTURED and isinstance(value, str):
            parsed = parse_written(value)
            value = value if name == "references" and not isinstance(parsed, list) else parsed
        if isinstance(value, dict):  # Parquet gives every row every key.
            value = {key: item for key, item in value.items() if item is not None}
        values[name] = cell if value is None and name in ("answer", "explanation") else value
    return Fields(values, entry.origin)


def _selected(results: Results, scan: Scan | None, split: str | None) -> Results:
    if not scan:
        return results
    join = Join(results.rows, scan, split)
    join.require_all()
    counts = Counter(row.split for row in join.rows)
    if split is None and len(counts) > 1:
        held = ", ".join(f"{count:,} of {name}" for name, count in counts.items())
        log.warning(f"The rows are of several splits: {held}. To score one, give --split.")
    rows = [row for row in join.rows if split in (None, row.split)]
    return replace(results, rows=rows, absent=join.absent(rows))


def _answerable(results: Results) -> Results:
    """A published task would count a table's row without a right answer as wrong."""
    if not any(row.example.answers for row in results.rows):
        withheld = dict.fromkeys(programs.OF_ANSWERS, programs.NO_ANSWERS)
        return replace(results, withheld={**withheld, **results.withheld})
    rows = [row for row in results.rows if row.example.answers or row.split or not row.labelled]
    if len(rows) < len(results.rows):
        log.warning(
            f"{len(results.rows) - len(rows):,} rows have no right answer, and are left out."
        )
    return replace(results, rows=rows)


def _as_meant(row: Row) -> Row:
    """In its task's words. "because" goes once, where the authors' scorer strips its letters."""
    answer = row.said.answer.strip()
    if not row.rules.published:  # A VCR model's answer only names a choice.
        answer = row.said.choice or answer
    elif answer not in row.rules.candidates(row.example):
        answer = row.rules.meant(answer)
    explanation = row.said.explanation.strip().removeprefix("because ").strip()
    return replace(row, said=replace(row.said, answer=answer, explanation=explanation))
