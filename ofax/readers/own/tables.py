"""The tables that a source holds: text files, Parquet, workbooks, Hugging Face datasets, or rows
that are already in memory.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.text import TITLE_LINES, MissingColumns, open_text, read_table
from ofax.errors import OfaxError
from ofax.readers.layouts import files_in, split_named, split_of
from ofax.readers.own import hugging_face
from ofax.readers.own.columns import REQUIRED, SPELLINGS, Columns
from ofax.readers.rows import Fields, json_line_rows, json_rows
from ofax.tasks import TASKS

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
_NOT_TABLES = re.compile(r"dataset_infos?\.json|~\$.*")  # The second is Excel's lock file.


@dataclass(frozen=True)
class Table:
    name: str
    rows: Iterable[Fields]
    named_split: str | None = None
    unknown_split: str | None = None
    """A dataset's name for the split, if that is none of ours."""
    folder: Path | None = None
    """Set if each split has a folder of its own."""

    def split(self) -> str | None:
        if self.unknown_split:
            raise OfaxError(
                f"{self.name}: {self.unknown_split} is not train, val or test. Give --source that "
                "split's own files, and --split."
            )
        return self.named_split


def find_tables(task: str, sources: Sequence[Any], columns: Columns) -> Iterator[Table]:
    places = [source for source in sources if isinstance(source, Path)]
    datasets = [source for source in places if hugging_face.is_saved_or_remote(source)]
    places = [source for source in places if source not in datasets]
    below = sorted(
        path for source in places for path in source.glob("*/") if split_named(path.name)
    )
    searches = itertools.product((_SUFFIXES, _WORKBOOKS), (places, below))
    found = (
        [p for p in files_in(where, kinds) if not _NOT_TABLES.fullmatch(p.name)]
        for kinds, where in searches
    )
    paths = next(filter(None, found), [])
    if not paths:
        datasets += _as_repositories(task, places)
    for unused in set(files_in(places, _WORKBOOKS)) - set(paths):
        log.warning(f"{unused} is not read, as other tables lie beside it. Name it with --source.")
    # One folder called dev or test is more likely a place of work than a split.
    by_folder = len({split_named(path.parent.name) for path in paths} - {None}) > 1
    for path in paths:
        folder = path.parent if by_folder else None
        split = split_of(path) or (split_named(folder.name) if folder else None)
        if path.suffix.lower() in _WORKBOOKS:
            for sheet, rows in _sheets(path, columns):
                yield Table(
                    f"{path}, sheet {sheet}", rows, split_named(sheet) or split, None, folder
                )
        else:
            yield Table(str(path), _rows(path, columns), split, None, folder)
    for source in [*datasets, *(s for s in sources if not isinstance(s, Path))]:
        for name, split, rows in hugging_face.splits(source):
            ours = split and split_of(Path(split))
            yield Table(name, rows, ours, None if ours else split)


def _as_repositories(task: str, folders: Sequence[Path]) -> Sequence[Path]:
    """A dataset's repository keeps its files in data/, or says in its README where they are."""
    for folder in folders:
        if not any((folder / name).exists() for name in ("data", "README.md")):
            raise OfaxError(
                f"{task} is none of the built-in tasks ({', '.join(TASKS)}), and {folder} holds no "
                "CSV, JSON, Parquet, workbook or Hugging Face dataset to make it from."
            )
    return folders


def _rows(path: Path, columns: Columns) -> Iterator[Fields]:
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        yield from hugging_face.parquet_rows(path)
        return
    with open_text(path) as text:
        opening = re.match(r'\s*(\[(?=\s*[\[\]{])|\{(?=\s*"))', text.read(1 << 12))
    if opening:
        yield from json_rows(path) if opening[1] == "[" else json_line_rows(path)
        return
    required = {field: columns.spellings(field) for field in REQUIRED}
    optional = {field: columns.spellings(field) for field in SPELLINGS}
    try:
        for line, cells in read_table(path, required, optional, under_own_headers=True):
            yield Fields(cells, f"{path}, line {line}")
    except MissingColumns as error:
        raise OfaxError(f"{error} Or say which column that is, with --column FIELD=NAME.") from None


def _sheets(path: Path, columns: Columns) -> Iterator[tuple[str, Iterator[Fields]]]:
    """Each sheet that has a header, below at most a few lines of title."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    def is_header(cells: list[Any]) -> bool:
        return all(columns.matches(field, cells) for field in REQUIRED)

    try:
        book = CalamineWorkbook.from_path(path)
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in shown}
    except CalamineError as error:
        raise OfaxError(f"{path} is not a workbook that opens ({error}). Save it again.") from None
    starts = {
        name: next((n for n, cells in enumerate(rows[:TITLE_LINES]) if is_header(cells)), None)
        for name, rows in sheets.items()
    }
    if all(start is None for start in starts.values()):
        first = next((cells for rows in sheets.values() for cells in rows if any(cells)), [])
        raise OfaxError(
            f"{path} has no sheet with the columns {' and '.join(REQUIRED)}. Its first row has "
            f"{', '.join(map(str, first))}. Say which is which, with --column FIELD=NAME."
        )
    for name in book.sheet_names:
        if (start := starts.get(name)) is None:
            log.warning(f"{path}: the sheet {name} is hidden or has no header, and is not read.")
        else:
            yield name, _sheet_rows(sheets[name], start, f"{path}, sheet {name}")


def _sheet_rows(rows: list[list[Any]], start: int, origin: str) -> Iterator[Fields]:
    header = [str(cell).strip() for cell in rows[start]]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise OfaxError(
            f"{origin}, row {start + 1}: two columns are called {repeated[0]}. Rename one."
        )
    for number, cells in enumerate(rows[start + 1 :], start + 2):
        if any(str(cell).strip() for cell in cells):
            whole = (int(c) if isinstance(c, float) and c.is_integer() else c for c in cells)
            values = {name: cell for name, cell in zip(header, whole, strict=True) if name}
            yield Fields(values, f"{origin}, row {number}")
