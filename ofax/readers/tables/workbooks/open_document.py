"""The sheets of an OpenDocument file, which stores each cell's text as it is shown."""

import itertools
import zipfile
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ofax.readers.tables.workbooks.sheet import Sheet

_OFFICE, _TABLE, _TEXT, _STYLE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "table", "text", "style")
)
_MAX_REPEATS = 1_000_000
"""Of cells that hold something. A few bytes can ask for billions."""


def read_ods(path: Path) -> dict[str, Sheet]:
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as content:
        root = ElementTree.parse(content).getroot()
    hidden = {
        style.get(f"{_STYLE}name")
        for style in root.iter(f"{_STYLE}style")
        if any(part.get(f"{_TABLE}display") == "false" for part in style)
    }
    return {
        table.get(f"{_TABLE}name", ""): _sheet(
            table, table.get(f"{_TABLE}style-name") not in hidden
        )
        for table in root.iter(f"{_TABLE}table")
    }


def _count(element: Element, name: str) -> int:
    return int(element.get(f"{_TABLE}number-{name}", 1))


def _sheet(table: Element, visible: bool) -> Sheet:
    sheet = Sheet(visible)
    top = 1
    repeats = 0
    for row in table.iter(f"{_TABLE}table-row"):
        rows = range(top, top + _count(row, "rows-repeated"))
        left = 1
        for cell in row:
            columns = range(left, left + _count(cell, "columns-repeated"))
            shown = "\n".join(map(_text_of, cell.findall(f"{_TEXT}p")))
            if text := shown or cell.get(f"{_OFFICE}value") or cell.get(f"{_OFFICE}boolean-value"):
                repeats += len(rows) * len(columns) - 1
                if repeats > _MAX_REPEATS:
                    raise ValueError(f"it repeats cells over {_MAX_REPEATS:,} times")
                for place in itertools.product(rows, columns):
                    sheet.put(*place, text)
            if (height := _count(cell, "rows-spanned")) > 1:
                sheet.merged.append((left, top, top + height - 1))
            left = columns.stop
        top = rows.stop
    return sheet


def _text_of(element: Element) -> str:
    if element.tag == f"{_TEXT}s":
        return " " * min(int(element.get(f"{_TEXT}c", 1)), 1000)
    own = {f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}.get(element.tag, element.text or "")
    return own + "".join(_text_of(child) + (child.tail or "") for child in element)
