"""Turns any source into tables: text files, Parquet, workbooks, Hugging Face datasets, or rows that
are already in memory. A new form needs one adapter here, and then every command takes it.

`required` is the columns by which a header is known, among titles and wrappers.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.csv_files import Columns, MissingColumns, field_key, from_cell, read_table
from ofax.common.text import open_text
from ofax.errors import OfaxError
from ofax.readers.layouts import files_in, split_named, split_of
from ofax.readers.rows import Fields
from ofax.readers.tables import hugging_face, json_forms, workbooks
from ofax.readers.tables.table import WAY_OUT, Table
from ofax.tasks import TASKS

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_JSON = re.compile(r'\s*(?:(?:```|#|//).*\n\s*)*(\[\s*[\[\]{]|\{\s*["}])')
"""Also after a fence or a comment, so that the error is about that line, and not about a CSV."""
_NOT_TABLES = re.compile(r"dataset_infos?\.json|~\$.*")  # The second is Excel's lock file.


def as_sources(given: Any) -> list[Any]:
    """Of one path, several paths, or one table in memory."""
    if given is None:
        return []
    several = isinstance(given, list | tuple)
    items = list(given) if several else [given]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [Path(item).expanduser() for item in items]
    return [items if several else given]


def find_tables(sources: Sequence[Any], required: Columns) -> Iterator[Table]:
    """`sources` are files, folders, datasets' ids, and tables in memory."""
    places = [source for source in sources if isinstance(source, Path)]
    datasets = [source for source in places if hugging_face.is_saved_or_remote(source)]
    places = [source for source in places if source not in datasets]
    paths = _files(places)
    if not paths:
        datasets += _as_repositories(places)
    # One folder called dev or test is more likely a place of work than a split.
    by_folder = len({split_named(path.parent.name) for path in paths} - {None}) > 1
    for path in paths:
        split = split_of(path) or (split_named(path.parent.name) if by_folder else None)
        for table in tables_in_file(path, required):
            yield dataclasses.replace(
                table, named_split=table.named_split or split, path=path, in_split_folder=by_folder
            )
    for source in [*datasets, *(source for source in sources if not isinstance(source, Path))]:
        yield from hugging_face.tables(source)


def _files(places: Sequence[Path]) -> list[Path]:
    """Those in the folders, or else in their folders for splits. Workbooks come last."""
    below = sorted(path for place in places for path in place.glob("*/") if split_named(path.name))
    paths: list[Path] = []
    for suffixes, where in itertools.product((_SUFFIXES, workbooks.SUFFIXES), (places, below)):
        paths = [path for path in files_in(where, suffixes) if not _NOT_TABLES.fullmatch(path.name)]
        if paths:
            break
    for unused in set(files_in(places, workbooks.SUFFIXES)) - set(paths):
        log.warning(f"{unused} is not read, as other tables lie beside it. Name it with --source.")
    return paths


def _as_repositories(folders: Sequence[Path]) -> Sequence[Path]:
    """A dataset's repository keeps its files in data/, or says in its README where they are."""
    for folder in folders:
        if not any((folder / name).exists() for name in ("data", "README.md")):
            raise OfaxError(
                f"{folder} holds no CSV, JSON, Parquet, workbook or Hugging Face dataset. Only the "
                f"built-in tasks ({', '.join(TASKS)}) are read from other layouts. {WAY_OUT}"
            )
    return folders


def tables_in_file(path: Path, required: Columns) -> Iterator[Table]:
    """Apart from a workbook, a file is known by its content."""
    if not path.is_file():
        raise OfaxError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() in workbooks.SUFFIXES:
        yield from workbooks.tables(path, required)
        return
    with path.open("rb") as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        yield Table(str(path), hugging_face.parquet_rows(path))
        return
    with open_text(path) as text:
        opening = text.read(1 << 12)
    if not opening.strip():
        yield Table(str(path), [])
    elif _JSON.match(opening):
        yield from json_forms.tables(path, required)
    else:
        yield Table(str(path), _csv_rows(path, required))


def _csv_rows(path: Path, required: Columns) -> Iterator[Fields]:
    """`ofax predict` guards texts that a spreadsheet would run, and here that is undone."""
    from_predict = None
    try:
        for line, cells in read_table(path, required, under_own_headers=True):
            if from_predict is None:
                from_predict = "predictedanswer" in map(field_key, cells)
            if from_predict:
                cells = {title: from_cell(cell) for title, cell in cells.items()}
            yield Fields(cells, f"{path}, line {line}")
    except MissingColumns as error:
        raise OfaxError(
            f"{error} Or say which column that is, with --column FIELD=NAME. {WAY_OUT}"
        ) from None
