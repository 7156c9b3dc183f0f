"""Excel and OpenDocument workbooks, read as their sheets look."""

from collections.abc import Iterator
from pathlib import Path

from ofax.common.console import log
from ofax.common.csv_files import TITLE_LINES, Columns, unique_titles
from ofax.errors import OfaxError
from ofax.readers.rows import Fields
from ofax.readers.split_names import splits_in_names
from ofax.readers.tables.table import WAY_OUT, Table, has_columns
from ofax.readers.tables.workbooks.excel import read_xls, read_xlsb, read_xlsx
from ofax.readers.tables.workbooks.open_document import read_ods
from ofax.readers.tables.workbooks.sheet import Sheet

_READERS = {
    ".xlsx": read_xlsx,
    ".xlsm": read_xlsx,
    ".xls": read_xls,
    ".xlsb": read_xlsb,
    ".ods": read_ods,
}
SUFFIXES = tuple(_READERS)


def tables(path: Path, required: Columns) -> Iterator[Table]:
    """Each visible sheet that has a header, below at most a few lines of title."""
    try:
        sheets = _READERS[path.suffix.lower()](path)
    except Exception as error:  # The libraries pass on those of their zip and XML parsers.
        raise OfaxError(
            f"{path} is not a workbook that opens ({error}). Save it again. {WAY_OUT}"
        ) from None
    headers = {
        name: _header_row(sheet, required) for name, sheet in sheets.items() if sheet.visible
    }
    columns = " and ".join(required)
    if not any(headers.values()):
        first = next((sheets[name] for name in headers if sheets[name].rows), Sheet(visible=True))
        raise OfaxError(
            f"{path} has no sheet with the columns {columns}. Its first row has "
            f"{_first_row(first)}. Say which is which, with --column FIELD=NAME."
        )
    for name, sheet in sheets.items():
        if headers.get(name) or not sheet.rows:
            continue
        if sheet.visible and _is_table(sheet):
            raise OfaxError(
                f"{path}: the sheet {name} lacks the columns {columns}. Its first row has "
                f"{_first_row(sheet)}. Give it the other sheets' header, or hide it."
            )
        log.info(f"Not read: the {'notes in the' if sheet.visible else 'hidden'} sheet {name}")
    found = {name: header for name, header in headers.items() if header}
    for (name, header), split in zip(found.items(), splits_in_names(list(found)), strict=True):
        origin = f"{path}, sheet {name}"
        yield Table(origin, _rows(sheets[name], header, origin), split)


def _is_table(sheet: Sheet) -> bool:
    return any(len(cells) > 1 for cells in sheet.rows.values())


def _first_row(sheet: Sheet) -> str:
    cells = next(iter(sheet.rows.values()), {})
    return ", ".join(str(getattr(cell, "shown", cell)) for cell in cells.values())[:300]


def _header_row(sheet: Sheet, required: Columns) -> int | None:
    numbers = (number for number in sorted(sheet.rows) if number <= TITLE_LINES)
    return next((n for n in numbers if has_columns(sheet.rows[n].values(), required)), None)


def _rows(sheet: Sheet, header: int, origin: str) -> Iterator[Fields]:
    numbers = [number for number in sorted(sheet.rows) if number > header]
    for column, first, last in sheet.merged:
        if first > header and column in sheet.rows.get(first, ()):
            for number in filter(sheet.rows.__contains__, range(first, min(last, numbers[-1]) + 1)):
                sheet.rows[number][column] = sheet.rows[first][column]
    columns = sorted({column for number in (header, *numbers) for column in sheet.rows[number]})
    names = map(sheet.rows[header].get, columns)
    titles = unique_titles(getattr(name, "shown", name) for name in names)
    for number in numbers:
        cells = (sheet.rows[number].get(column, "") for column in columns)
        yield Fields(dict(zip(titles, cells, strict=True)), f"{origin}, row {number}")
