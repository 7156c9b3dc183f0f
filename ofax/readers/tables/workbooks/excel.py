"""The sheets of Excel's three kinds of file."""

import io
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from ofax.readers.tables.workbooks.sheet import Sheet, SheetCell


def read_xlsx(path: Path) -> dict[str, Sheet]:
    import openpyxl

    with (
        warnings.catch_warnings(action="ignore"),  # Of styles and the like, which it would lose.
        closing(openpyxl.load_workbook(path, read_only=True)) as book,
    ):
        return {sheet.title: _xlsx_sheet(sheet) for sheet in book.worksheets}


def _xlsx_sheet(source: Any) -> Sheet:
    """Through openpyxl's parser, as its streaming sheets do not tell of merged cells."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser

    book = source.parent
    sheet = Sheet(visible=source.sheet_state == "visible")

    def parser(file: Any, *, results: bool) -> Any:
        dates = book.epoch, book._date_formats, book._timedelta_formats
        return WorkSheetParser(file, source._shared_strings, results, *dates)

    def cells(parsing: Any) -> Iterator[Any]:
        return (ReadOnlyCell(source, **cell) for _, row in parsing.parse() for cell in row)

    without_result = set()
    with source._get_source() as file:
        parsing = parser(file, results=True)
        for cell in cells(parsing):
            sheet.put(cell.row, cell.column, _xlsx_value(cell))
            if cell.value is None and cell.data_type == "n":
                without_result.add(cell.coordinate)
    for span in parsing.merged_cells.mergeCell if parsing.merged_cells else ():
        sheet.merged.append((span.min_col, span.min_row, span.max_row))
    with source._get_source() as file:
        for cell in cells(parser(file, results=False)) if without_result else ():
            if cell.data_type == "f" and cell.coordinate in without_result:
                holds = "a formula that was never calculated"
                sheet.put(cell.row, cell.column, SheetCell.without_value(cell.coordinate, holds))
    return sheet


def _xlsx_value(cell: Any) -> Any:
    from openpyxl.utils.escape import unescape

    if cell.data_type == "e":
        return SheetCell.without_value(cell.coordinate, f"the error {cell.value}", cell.value)
    if isinstance(cell.value, str):
        return unescape(cell.value)
    return SheetCell.of(cell.coordinate, cell.value, cell.number_format)


def read_xls(path: Path) -> dict[str, Sheet]:
    import xlrd

    book = xlrd.open_workbook(path, io.StringIO(), formatting_info=True, ragged_rows=True)
    sheets = {}
    for source in book.sheets():
        sheets[source.name] = sheet = Sheet(visible=source.visibility == 0)
        for row, cells in enumerate(source.get_rows()):
            for column, cell in enumerate(cells):
                sheet.put(row + 1, column + 1, _xls_value(book, cell, xlrd.cellname(row, column)))
        sheet.merged = [(left + 1, top + 1, end) for top, end, left, _ in source.merged_cells]
    return sheets


def _xls_value(book: Any, cell: Any, address: str) -> Any:
    import xlrd

    if cell.ctype == xlrd.XL_CELL_ERROR:
        error = xlrd.error_text_from_code[cell.value]
        return SheetCell.without_value(address, f"the error {error}", error)
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return bool(cell.value)
    if isinstance(cell.value, str):
        return cell.value
    value = cell.value
    if cell.ctype == xlrd.XL_CELL_DATE:
        value = xlrd.xldate_as_datetime(value, book.datemode)
    number_format = book.format_map[book.xf_list[cell.xf_index].format_key]
    return SheetCell.of(address, value, number_format.format_str or "General")


def read_xlsb(path: Path) -> dict[str, Sheet]:
    """No library tells this kind's number formats, so a fraction's look is unknown."""
    from openpyxl.utils import get_column_letter
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_path(path)
    sheets = {}
    for about in book.sheets_metadata:
        sheets[about.name] = sheet = Sheet(visible=about.visible == SheetVisibleEnum.Visible)
        source = book.get_sheet_by_name(about.name)
        for row, values in enumerate(source.to_python(skip_empty_area=False), 1):
            for column, value in enumerate(values, 1):
                cell: Any = value
                if isinstance(value, float) and not value.is_integer():
                    problem = "holds a number whose format ofax cannot see. Save the file as .xlsx."
                    cell = SheetCell(f"{get_column_letter(column)}{row}", value, value, problem)
                sheet.put(row, column, cell)
    return sheets
