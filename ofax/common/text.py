"""Text and JSON files as people really save them: in any encoding, with any line ending."""

import json
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import chardet

from ofax.errors import OfaxError

_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
MAX_LINE = 64 << 20
"""A row of a TSV holds a whole image."""
MAX_JSON_BYTES = 2 << 30
MAX_NESTING = 64
_EXAMINED_BYTES = 256 << 20
"""A larger file is known by its start, so that it need not fit in memory."""


def _encoding_of(data: bytes) -> str:
    era = chardet.EncodingEra.MODERN_WEB
    found = chardet.detect(data, encoding_era=era, max_bytes=_EXAMINED_BYTES)["encoding"]
    return "utf-8" if found in (None, "ascii") else str(found)


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise OfaxError(f"There is no file {path}. Check the path.")


def _start_of(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(min(size, path.stat().st_size))
    if data.startswith(_WORKBOOKS):
        raise OfaxError(
            f"{path} is a workbook or a zip. Export its sheet as CSV, or give its true ending."
        )
    return data


def first_characters(path: Path) -> str:
    """Enough to tell a file's layout by."""
    data = _start_of(path, 1 << 15)
    return data.decode(_encoding_of(data), errors="replace").replace("\r", "\n")


@contextmanager
def open_text(path: Path, encoding: str | None = None) -> Iterator[TextIO]:
    """The file's text, with every kind of line ending as a line feed."""
    _require_file(path)
    encoding = encoding or _encoding_of(_start_of(path, _EXAMINED_BYTES))
    try:
        with path.open(encoding=encoding) as file:
            yield file
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 30, 0) : error.end + 30]
        raise OfaxError(
            f"{path} is not all {encoding} text, as at {near!r}. Correct that, and save the file "
            "as UTF-8."
        ) from None


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {next(k for k in keys if keys.count(k) > 1)!r} stands twice")
    return fields


def parse_json(text: str, origin: object, line: int | None = None, *, in_file: bool = True) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_no_repeats)
    except json.JSONDecodeError as error:
        problem = f"line {line or error.lineno}, column {error.colno}: {error.msg}"
    except RecursionError:
        problem = f"line {line or 1}: its brackets nest many hundreds deep"
    except ValueError as error:
        problem = f"line {line}: {error}" if line else str(error)
    again = ", or fetch the file again" if in_file else ""
    raise OfaxError(f"{origin}, {problem}. Correct the JSON there{again}.")


def nests_too_deeply(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            item
            for holder in level
            if isinstance(holder, dict | list | tuple)
            for item in (holder.values() if isinstance(holder, dict) else holder)
        ]
        if not level:
            return False
    return True


def check_nesting(value: Any, origin: str) -> None:
    """Whatever walks a value by recursion can then do so safely."""
    if nests_too_deeply(value):
        raise OfaxError(f"{origin}: its brackets nest over {MAX_NESTING} deep. Flatten that value.")


def read_json(path: Path, encoding: str | None = None) -> Any:
    if path.is_file() and path.stat().st_size > MAX_JSON_BYTES:
        raise OfaxError(
            f"{path} is over {MAX_JSON_BYTES >> 30} GB. Save it as JSON Lines, or in parts."
        )
    with open_text(path, encoding) as file:
        return parse_json(file.read(), path)


def read_json_object(path: Path, encoding: str | None = None) -> dict[str, Any]:
    value = read_json(path, encoding)
    if not isinstance(value, dict):
        raise OfaxError(f"{path} must hold one JSON object, in curly brackets.")
    return value


def read_stored_object(path: Path) -> dict[str, Any]:
    """A file that ofax or a library wrote, and that is UTF-8 unless it is damaged."""
    return read_json_object(path, "utf-8-sig")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise OfaxError(
                    f"{path}, line {number} is over {MAX_LINE >> 20} MB. Check its line breaks."
                )
            if line.strip():
                yield number, line


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    return ((number, parse_json(line, path, number)) for number, line in read_lines(path))


def stream_json_list(path: Path, key: str) -> Iterator[Any]:
    """The items of the list under `key`, from a file too large to hold."""
    import ijson

    with open_text(path) as file:
        as_bytes = SimpleNamespace(read=lambda size: file.read(size).encode())
        try:
            yield from ijson.items(as_bytes, f"{key}.item", use_float=True)
        except ijson.JSONError as error:
            raise OfaxError(f"{path} is not whole JSON ({error}). Fetch it again.") from None


def plain(text: str) -> str:
    """One spelling for texts that look alike: composed accents, and no no-break spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\xa0", " ")
