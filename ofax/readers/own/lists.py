"""Cells that may hold one value or several."""

import ast
import datetime
import json
import re
from contextlib import suppress
from typing import Any

from ofax.readers.rows import Fields, is_number

_LIST = re.compile(r"""\s*\[\s*(["']|[-\d.,\s]*\]\s*$)""")


def written_value(fields: Fields, name: str) -> Any:
    """The cell's value, which may be a list written in JSON, or as pandas writes one."""
    value = fields.get(name)
    if not (isinstance(value, str) and _LIST.match(value)):
        return value
    text = fields.text(name)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if not re.search(r"""['"]\s+['"]""", text):  # Python would join NumPy's ['a' 'b'] into one.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return fields.refuse(name, 'a whole list with commas, like ["two", "2"]')


def several(
    fields: Fields, name: str, separator: str | None = None, *, whole: bool = False
) -> tuple[str, ...]:
    """Numbers, dates and truth values become words. With `whole`, even a list is one value."""
    value = fields.get(name) if whole else written_value(fields, name)
    if whole and isinstance(value, list):
        value = json.dumps(value, ensure_ascii=False, default=str)
    elif isinstance(value, str) and separator:
        value = value.split(separator)
    items = [] if value is None else value if isinstance(value, list) else [value]
    return tuple(filter(None, Fields({name: list(map(_spelt, items))}, fields.origin).texts(name)))


def _spelt(item: Any) -> Any:
    if isinstance(item, bool):
        return "yes" if item else "no"
    if isinstance(item, datetime.date | datetime.time):
        return item.isoformat()
    return str(int(item) if item == int(item) else item) if is_number(item) else item
