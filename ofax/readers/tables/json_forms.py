"""The shapes in which people keep rows in JSON."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.csv_files import Columns, field_key, unique_titles
from ofax.common.text import MAX_LINE, open_text, read_json
from ofax.errors import OfaxError
from ofax.readers.rows import Fields, json_line_rows
from ofax.readers.split_names import split_named, splits_in_names
from ofax.readers.tables.chats import has_turns
from ofax.readers.tables.table import WAY_OUT, Table, has_columns


def tables(path: Path, required: Columns) -> Iterator[Table]:
    if _is_json_lines(path):
        yield Table(str(path), json_line_rows(path))
        return
    whole = read_json(path)
    rows = _rows(whole, str(path), required)
    if rows is not None:
        yield Table(str(path), rows)
        return
    if not isinstance(whole, dict):
        raise OfaxError(f"{path} must hold rows as objects with named fields. {WAY_OUT}")
    # A wrapper, such as {"info": ..., "questions": [...]} or {"train": [...], "test": [...]}.
    parts = {key: _rows(part, f"{path}, {key}", required) for key, part in whole.items()}
    found = {key: rows for key, rows in parts.items() if rows}
    fitting = {key: rows for key, rows in found.items() if _is_row(rows[0].values, required)}
    splits = dict(zip(found, splits_in_names(list(found)), strict=True))
    chosen = {
        key: rows for key, rows in found.items() if key in fitting or splits[key] or not fitting
    }
    if not chosen:  # One row, whose columns have other names.
        yield Table(str(path), [Fields(whole, f"{path}, line 1")])
    if len(chosen) > 1 and not all(map(splits.get, chosen)):
        raise OfaxError(
            f"{path} has the keys {', '.join(whole):.200}, and it is not clear which of them holds "
            f"the rows. Keep one list of rows. {WAY_OUT}"
        )
    if chosen and (others := [key for key in whole if key not in chosen]):
        log.info(f"Not read: {', '.join(others):.200}, in {path}")
    for key, rows in chosen.items():
        yield Table(f"{path}, {key}", rows, splits[key], key=key)


def _is_json_lines(path: Path) -> bool:
    with open_text(path) as file:
        lines = (line.strip() for line in iter(lambda: file.readline(MAX_LINE), ""))
        first, *others = itertools.islice(filter(None, lines), 2)
    if not first.startswith("{") or first == "{":
        return False
    return bool(others) and (first.endswith("}") or path.suffix.lower() in (".jsonl", ".ndjson"))


def _is_row(value: Any, required: Columns) -> bool:
    return has_columns(value, required) or has_turns(value)


def _rows(value: Any, origin: str, required: Columns) -> list[Fields] | None:
    """None if `value` is no table."""
    if isinstance(value, list):
        is_table = not value or any(isinstance(row, dict) for row in value)
        return _numbered(value, origin) if is_table else None
    if not isinstance(value, dict):
        return None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return _numbered(_under_titles(value["columns"], value["data"], origin), origin)
    if _is_row(value, required):
        rows = _by_columns(value, origin, required)
        return [Fields(value, f"{origin}, line 1")] if rows is None else _numbered(rows, origin)
    if all(isinstance(row, dict) for row in value.values()) and not any(map(split_named, value)):
        keyed = [_keyed(key, row, origin) for key, row in value.items()]
        is_wrapper = any(_holds_rows(row.values, required) for row in keyed[:3])
        return None if is_wrapper else keyed
    return None


def _holds_rows(value: Mapping[str, Any], required: Columns) -> bool:
    return any(isinstance(part, dict) and _is_row(part, required) for part in value.values())


def _numbered(rows: Iterable[Any], origin: str) -> list[Fields]:
    return [Fields(row, f"{origin}, row {number}") for number, row in enumerate(rows, 1)]


def _under_titles(header: list[Any], rows: list[Any], origin: str) -> Iterator[dict[Any, Any]]:
    """pandas' orient="split"."""
    titles = unique_titles(header)
    for number, cells in enumerate(rows, 1):
        if not isinstance(cells, list) or len(cells) != len(titles):
            raise OfaxError(f"{origin}, row {number}: give it a cell for each of the columns.")
        yield dict(zip(titles, cells, strict=True))


def _keyed(key: str, row: dict[str, Any], origin: str) -> Fields:
    """The key is the row's id, unless it has one."""
    has_id = "id" in map(field_key, row)
    return Fields(row if has_id else {"id": key, **row}, f"{origin}, row {key}")


def _by_columns(value: dict[str, Any], origin: str, required: Columns) -> list[Any] | None:
    """Rows from a list for each column, or from pandas' default. None if `value` is one row."""
    wanted = {field_key(name) for names in required.values() for name in names}
    needed = [column for name, column in value.items() if field_key(name) in wanted]
    if (
        has_turns(value)
        or not needed
        or not all(isinstance(column, list | dict) for column in needed)
    ):
        return None
    columns = {
        name: column if isinstance(column, dict) else dict(enumerate(column))
        for name, column in value.items()
        if isinstance(column, list | dict)
    }
    if len(set(map(len, columns.values()))) > 1:
        lengths = ", ".join(f"{name} {len(column):,}" for name, column in columns.items())
        raise OfaxError(f"{origin}: its columns differ in length ({lengths}). Make them equal.")
    keys = next(iter(columns.values()))
    shared = {name: cell for name, cell in value.items() if name not in columns}
    return [shared | {name: column.get(key) for name, column in columns.items()} for key in keys]
