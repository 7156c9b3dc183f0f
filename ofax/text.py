"""Text files as people really save them: any encoding, line ending and separator.

Every reader of JSON, JSON Lines and CSV goes through here.
"""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from ofax.errors import OfaxError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BEYOND_ASCII = re.compile("[^\0-\x7f\udc80-\udcff]")
_TITLE_LINES = 20


def _encoding(path: Path) -> str:
    """A byte-order mark decides. Without one it is UTF-8 if all of it is, else Windows-1252."""
    with path.open("rb") as file:
        start = file.read(4)
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    if b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    invalid = False
    with path.open(encoding="utf-8", errors="surrogateescape") as text:
        while block := text.read(1 << 20):
            if not block.isascii():
                if _BEYOND_ASCII.search(block):
                    return "utf-8"  # Reading a mixture as Windows text would garble this part.
                invalid = True
    return "cp1252" if invalid else "utf-8"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """The file's text, with every kind of line ending as a line feed."""
    if not path.is_file():
        raise OfaxError(f"There is no file {path}. Check the path.")
    encoding = _encoding(path)
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeDecodeError:
        with path.open(encoding=encoding, errors="replace") as file:
            line = next((n for n, text in enumerate(file, 1) if "\ufffd" in text), 1)
        raise OfaxError(
            f"{path}, line {line}: these bytes are not {encoding} text, as the rest is. "
            "Correct the line and save the file as UTF-8."
        ) from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} stands twice")
    return fields


def parse_json(text: str, origin: object, line: int | None = None) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_no_repeats)
    except json.JSONDecodeError as error:
        problem = f"line {line or error.lineno}, column {error.colno}: {error.msg}"
    except (ValueError, RecursionError) as error:
        problem = f"line {line}: {error}" if line else str(error)
    raise OfaxError(f"{origin}, {problem}. Correct the JSON there, or fetch the file again.")


def read_json(path: Path) -> Any:
    with open_text(path) as file:
        return parse_json(file.read(), path)


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise OfaxError(f"{path} must hold one JSON object, in curly brackets.")
    return value


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and value."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                yield number, parse_json(line, path, number)


def plain(text: str) -> str:
    """One spelling for texts that look alike: composed accents, and no no-break spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")


def field_key(name: str) -> str:
    """What is left of a column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def read_table(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells under `columns`, from a CSV or its like.

    The header is the first line that names all of `columns`, and shows the separator.
    """
    with open_text(path) as file:
        skipped, separator, header = _find_header(file, path, columns)
        places = {name: header.index(field_key(name)) for name in columns}
        rows = csv.reader(file, delimiter=separator, strict=True, skipinitialspace=True)
        line = skipped + 1
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells) and [*map(field_key, cells)] != header:
                    if len(cells) <= max(places.values()) or any(cells[len(header) :]):
                        raise OfaxError(
                            f"{path}, line {line}: {len(cells)} cells under a header of "
                            f"{len(header)}. Fill in the row, and quote text that has a "
                            f"{separator!r} or a line break."
                        )
                    yield line, {name: cells[place] for name, place in places.items()}
                line = skipped + rows.line_num + 1
        except csv.Error as error:
            raise OfaxError(f"{path}, line {line}: {error}. Check that row's quotes.") from None


def _find_header(file: TextIO, path: Path, columns: Sequence[str]) -> tuple[int, str, list[str]]:
    missing = list(columns)
    for number in range(1, _TITLE_LINES + 1):
        line = file.readline(1 << 16)
        for separator in ",;\t|":
            cells = next(csv.reader(io.StringIO(line), delimiter=separator), [])
            header = [field_key(cell) for cell in cells]
            absent = [name for name in columns if field_key(name) not in header]
            missing = min(missing, absent, key=len)
            if absent:
                continue
            if twice := [name for name in columns if header.count(field_key(name)) > 1]:
                raise OfaxError(f"{path}, line {number}: two columns are {twice[0]}. Remove one.")
            return number, separator, header
    raise OfaxError(
        f"{path} has no column {', '.join(missing)}. Its header must name {', '.join(columns)}."
    )
