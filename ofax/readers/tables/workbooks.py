"""Excel and OpenDocument workbooks, read as their sheets look."""

import datetime
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.csv_files import TITLE_LINES, Columns, unique_titles
from ofax.errors import OfaxError
from ofax.readers.layouts import split_named
from ofax.readers.rows import Fields, is_number
from ofax.readers.tables.table import WAY_OUT, Table, has_columns

_OPEN_XML = (".xlsx", ".xlsm")
SUFFIXES = (*_OPEN_XML, ".xls", ".xlsb", ".ods")
_PLAIN_FORMATS = ("general", "@", "0")


@dataclass(frozen=True)
class SheetCell:
    """A cell whose stored value is not what the sheet shows."""

    address: str
    stored: Any
    shown: Any
    problem: str | None = None
    """Why it cannot be used."""
    unknown_format: str | None = None
    """The number's format, if `shown` does not follow it."""


@dataclass
class _Sheet:
    """Only cells that hold something, since one stray cell can make a sheet a million rows long."""

    rows: dict[int, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    """By row and column, both from 1."""
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    """The column, first row and last row of each merged range."""

    def put(self, row: int, column: int, value: Any) -> None:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if value is not None and str(value).strip():
            self.rows[row][column] = value


def tables(path: Path, required: Columns) -> Iterator[Table]:
    """Each visible sheet that has a header, below at most a few lines of title."""
    try:
        sheets = _open_xml(path) if path.suffix.lower() in _OPEN_XML else _other_format(path)
    except Exception as error:  # The libraries pass on those of their zip and XML parsers.
        raise OfaxError(
            f"{path} is not a workbook that opens ({error}). Save it again. {WAY_OUT}"
        ) from None
    headers = {name: _header_row(sheet, required) for name, sheet in sheets.items()}
    if not any(headers.values()):
        first = next((cells for sheet in sheets.values() for cells in sheet.rows.values()), {})
        raise OfaxError(
            f"{path} has no sheet with the columns {' and '.join(required)}. Its first row has "
            f"{', '.join(map(str, first.values()))}. Say which is which, with --column FIELD=NAME."
        )
    for name, header in headers.items():
        origin = f"{path}, sheet {name}"
        if header is None:
            log.warning(f"{path}: the sheet {name} is hidden or has no header, and is not read.")
        else:
            yield Table(origin, _rows(sheets[name], header, origin), split_named(name))


def _header_row(sheet: _Sheet, required: Columns) -> int | None:
    numbers = (number for number in sorted(sheet.rows) if number <= TITLE_LINES)
    return next((n for n in numbers if has_columns(sheet.rows[n].values(), required)), None)


def _rows(sheet: _Sheet, header: int, origin: str) -> Iterator[Fields]:
    numbers = [number for number in sorted(sheet.rows) if number > header]
    for column, first, last in sheet.merged:
        if first > header and column in sheet.rows.get(first, ()):
            for number in filter(sheet.rows.__contains__, range(first, last + 1)):
                sheet.rows[number][column] = sheet.rows[first][column]
    columns = sorted({column for number in (header, *numbers) for column in sheet.rows[number]})
    names = map(sheet.rows[header].get, columns)
    titles = unique_titles(getattr(name, "shown", name) for name in names)
    for number in numbers:
        cells = (sheet.rows[number].get(column, "") for column in columns)
        yield Fields(dict(zip(titles, cells, strict=True)), f"{origin}, row {number}")


def _open_xml(path: Path) -> dict[str, _Sheet]:
    import openpyxl

    with (
        warnings.catch_warnings(action="ignore"),  # Of styles and the like, which it would lose.
        closing(openpyxl.load_workbook(path, read_only=True)) as book,
    ):
        return {
            sheet.title: _read_sheet(sheet) if sheet.sheet_state == "visible" else _Sheet()
            for sheet in book.worksheets
        }


def _read_sheet(source: Any) -> _Sheet:
    """Through openpyxl's parser, as its streaming sheets do not tell of merged cells."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book, sheet = source.parent, _Sheet()

    def parser(file: Any, *, results: bool) -> Any:
        dates = book.epoch, book._date_formats, book._timedelta_formats
        return WorkSheetParser(file, source._shared_strings, results, *dates)

    def cells(parsing: Any) -> Iterator[Any]:
        return (ReadOnlyCell(source, **cell) for _, row in parsing.parse() for cell in row)

    without_result = set()
    with source._get_source() as file:
        parsing = parser(file, results=True)
        for cell in cells(parsing):
            sheet.put(cell.row, cell.column, _as_shown(cell))
            if cell.value is None and cell.data_type == "n":
                without_result.add(cell.coordinate)
    for span in parsing.merged_cells.mergeCell if parsing.merged_cells else ():
        sheet.merged.append((span.min_col, span.min_row, span.max_row))
    with source._get_source() as file:
        for cell in cells(parser(file, results=False)) if without_result else ():
            if cell.data_type == "f" and cell.coordinate in without_result:
                problem = "a formula that was never calculated"
                sheet.put(cell.row, cell.column, SheetCell(cell.coordinate, None, "", problem))
    return sheet


def _as_shown(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    value = cell.value
    if cell.data_type == "e":
        return SheetCell(cell.coordinate, value, value, f"the error {value}")
    if isinstance(value, str):
        return unescape(value)
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if not is_number(value) or cell.number_format.lower() in _PLAIN_FORMATS:
        return value
    if re.fullmatch("0+", cell.number_format) and value == int(value):
        return SheetCell(cell.coordinate, value, str(int(value)).zfill(len(cell.number_format)))
    if percent := re.fullmatch(r"(0(?:\.0+)?)%", cell.number_format):
        shown = (100 * Decimal(str(value))).quantize(Decimal(percent[1]), ROUND_HALF_UP)
        return SheetCell(cell.coordinate, value, f"{shown}%")
    return SheetCell(cell.coordinate, value, value, unknown_format=cell.number_format)


def _other_format(path: Path) -> dict[str, _Sheet]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book, sheets = CalamineWorkbook.from_path(path), {}
    log.warning(
        f"In a {path.suffix} file, ofax cannot see number formats, errors such as #N/A, or in some "
        f"cases merged cells. If {path} has any, save it as .xlsx."
    )
    for about in book.sheets_metadata:
        sheets[about.name] = sheet = _Sheet()
        if about.visible != SheetVisibleEnum.Visible:
            continue
        source = book.get_sheet_by_name(about.name)
        for row, values in enumerate(source.to_python(skip_empty_area=False), 1):
            for column, value in enumerate(values, 1):
                sheet.put(row, column, value)
        for (top, left), (bottom, _) in source.merged_cell_ranges or ():
            sheet.merged.append((left + 1, top + 1, bottom + 1))
    return sheets
