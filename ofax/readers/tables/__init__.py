"""Turns any source into tables: text files, Parquet, workbooks, Hugging Face datasets, or rows that
are already in memory. A new form needs one adapter here, and then every command takes it.

`required` is the columns by which a header is known, among titles and wrappers.
"""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.csv_files import Columns, MissingColumns, field_key, from_cell, read_table
from ofax.common.text import first_characters
from ofax.errors import OfaxError, abridge
from ofax.readers.layouts import files_in
from ofax.readers.rows import Fields
from ofax.readers.split_names import splits_in_names
from ofax.readers.tables import hugging_face, json_forms, workbooks
from ofax.readers.tables.table import WAY_OUT, Table
from ofax.tasks import TASKS

_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", *workbooks.SUFFIXES)
_OTHER_TABLES = (".txt", ".tab", ".xml", ".yaml", ".yml", ".gz", ".pkl", ".feather", ".numbers")
_JSON = re.compile(r'\s*(?:(?:```|#|//).*\n\s*)*(\[\s*[\[\]{]|\{\s*["}])')
"""Also after a fence or a comment, so that the error is about that line, and not about a CSV."""
_SWALLOWED_ROW = re.compile(r"(?im)^(?!\A).{0,300}?\.(?:jpe?g|png|webp|gif|bmp|tiff?)[,;\t]\S")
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
    for path, split, in_split_folder in _with_splits(paths):
        for table in tables_in_file(path, required):
            yield dataclasses.replace(
                table,
                named_split=table.named_split or split,
                path=path,
                in_split_folder=in_split_folder,
            )
    for source in [*datasets, *(source for source in sources if not isinstance(source, Path))]:
        yield from hugging_face.tables(source)


def holds_tables(folder: Path) -> bool:
    """At any depth. What `ofax predict` wrote there does not count."""
    tables = (path for path in _tables_below(folder) if path.suffix.lower() in _SUFFIXES)
    return any(
        path.suffix not in (".csv", ".jsonl") or "predicted_answer" not in first_characters(path)
        for path in tables
    )


def _with_splits(paths: Sequence[Path]) -> Iterator[tuple[Path, str | None, bool]]:
    """Each file, the split that its name or its folder's gives, and if its folder gives one."""
    of_folders = splits_in_names([path.parent.name for path in paths])
    if len(set(of_folders) - {None}) < 2:  # One folder called test is more likely a place of work.
        of_folders = [None] * len(paths)
    of_files = splits_in_names([path.stem for path in paths])
    for path, own, of_folder in zip(paths, of_files, of_folders, strict=True):
        yield path, own or of_folder, of_folder is not None


def _files(places: Sequence[Path]) -> list[Path]:
    """Those in the folders, or else in their folders for splits. Any that is left is named."""

    def tables_in(folders: Sequence[Path], suffixes: Sequence[str]) -> list[Path]:
        found = dict.fromkeys(files_in(folders, suffixes))
        return [path for path in found if not _NOT_TABLES.fullmatch(path.name)]

    inner = sorted(path for place in places for path in place.glob("*/"))
    splits = splits_in_names([folder.name for folder in inner])
    below = [folder for folder, split in zip(inner, splits, strict=True) if split]
    paths = tables_in(places, _SUFFIXES) or tables_in(below, _SUFFIXES)
    everywhere = (path for place in places if place.is_dir() for path in _tables_below(place))
    others = sorted(map(str, set(everywhere) - set(paths)))
    if paths and others:
        log.info(f"Not read, unless --source names them:{abridge(others, 5)}")
    return paths


def _tables_below(folder: Path) -> Iterator[Path]:
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        for name in names:
            if name.lower().endswith((*_SUFFIXES, *_OTHER_TABLES)) and name[0] not in ".~":
                yield Path(root, name)


def _as_repositories(folders: Sequence[Path]) -> Sequence[Path]:
    """A dataset's repository keeps its files in data/, or says in its README where they are."""
    for folder in folders:
        if any((folder / name).exists() for name in ("data", "README.md")):
            continue
        if deeper := sorted(map(str, _tables_below(folder))):
            raise OfaxError(f"Give --source the tables that {folder} holds:{abridge(deeper, 5)}")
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
    opening = first_characters(path)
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
            if any("\n" in cell and _SWALLOWED_ROW.search(cell) for cell in cells.values()):
                raise OfaxError(
                    f"{path}, line {line}: a cell opens with a quote, and takes in the rows below "
                    "it. Double that quote, and put the cell in quotes."
                )
            yield Fields(cells, f"{path}, line {line}")
    except MissingColumns as error:
        raise OfaxError(
            f"{error} Or say which column that is, with --column FIELD=NAME. {WAY_OUT}"
        ) from None
