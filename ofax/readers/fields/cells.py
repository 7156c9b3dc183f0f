"""What a cell holds, whichever library or program put it there."""

import ast
import datetime
import json
import math
import os
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from ofax.common.text import nests_too_deeply
from ofax.readers.rows import is_number
from ofax.readers.tables.workbooks.formats import iso
from ofax.readers.tables.workbooks.sheet import SheetCell

_LIST = re.compile(r"""\s*\[\s*(["']|\[\s*["']|[-\d.,\s]*\]\s*$)""")
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[\d.]*"""
_WITHOUT_COMMAS = re.compile(rf"\[\s*(?:{_ITEM})(?:\s+(?:{_ITEM}))+\s*\]")
_QUOTED = re.compile(_ITEM)
_WRITTEN_AS_TEXT = (Decimal, datetime.timedelta, uuid.UUID)


def plain_value(cell: Any) -> Any:
    """In Python's own types. An empty cell is None."""
    if isinstance(cell, SheetCell):
        cell = cell.shown
    if isinstance(cell, list | tuple | np.ndarray):
        return [item if isinstance(item, str) else plain_value(item) for item in cell]
    if isinstance(cell, np.floating):
        cell = float(str(cell))  # The digits that it was written with.
    elif isinstance(cell, np.generic):
        cell = cell.item()
    is_blank = isinstance(cell, str) and not cell.strip()
    return None if is_blank or (isinstance(cell, float) and math.isnan(cell)) else cell


def is_measurement(cell: Any) -> bool:
    """A number, or a text that spells one."""
    return bool(re.fullmatch(r"\s*-?[\d.,]+\s*", str(plain_value(cell))))


def looks_like_list(value: Any) -> bool:
    return isinstance(value, str) and bool(_LIST.match(value))


def parse_written(text: str) -> Any:
    """A list or a dictionary as JSON, Python or NumPy writes it. None if the text is neither."""
    value = _parsed(text)
    return None if nests_too_deeply(value) else value


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    text = text.strip()
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if _WITHOUT_COMMAS.fullmatch(text):
            return list(map(ast.literal_eval, _QUOTED.findall(text)))
        if not re.search(r"\0\s*\0", _QUOTED.sub("\0", text)):  # Python would join 'a' 'b'.
            return ast.literal_eval(text)
    return None


def spelt(item: Any) -> Any:
    """Numbers, dates and truth values become words."""
    if isinstance(item, bool):
        return "yes" if item else "no"
    if isinstance(item, datetime.date | datetime.time):
        return iso(item)
    if is_number(item):
        return str(int(item) if item == int(item) else item)
    return str(item) if isinstance(item, _WRITTEN_AS_TEXT) else item


def as_json(cell: Any) -> Any:
    """A cell as it came, as far as JSON can hold it. A second picture's bytes become null."""
    value = cell if isinstance(cell, str) else plain_value(cell)
    if isinstance(value, Mapping):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(as_json, value))
    if isinstance(value, datetime.date | datetime.time):
        return iso(value)
    if isinstance(value, (*_WRITTEN_AS_TEXT, os.PathLike)):
        return str(value)
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    return value if isinstance(value, bool) or is_number(value) else None
