"""Text and JSON files as people really save them: in any encoding, with any line ending."""

import functools
import itertools
import json
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import chardet

from ofax.common.console import log
from ofax.errors import OfaxError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252")
_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
MAX_LINE = 64 << 20
"""A row of a TSV holds a whole image."""
MAX_JSON_BYTES = 2 << 30


def _first_beyond_ascii(path: Path, *, whole: bool) -> bytes:
    """The part that shows a file's encoding, which in a TSV of images may lie gigabytes in."""
    with path.open("rb") as file:
        if b"\0" in (start := file.peek()):
            return start
        lines = itertools.islice(iter(lambda: file.readline(MAX_LINE), b""), None if whole else 1)
        return next((line for line in lines if not line.isascii()), b"")


def _line_beyond_ascii(path: Path, encoding: str, errors: str) -> tuple[int, str]:
    with path.open(encoding=encoding, errors=errors) as text:
        return next(((n, line) for n, line in enumerate(text, 1) if not line.isascii()), (0, ""))


@functools.cache
def _warn_of_guess(path: Path) -> None:
    """Nothing in the bytes tells one Windows code page from another, but their owner can."""
    number, line = _line_beyond_ascii(path, "cp1252", "replace")
    if other := _line_beyond_ascii(path, "utf-8", "ignore")[0]:
        raise OfaxError(
            f"{path}, line {number}: these bytes are not UTF-8 text, as line {other} is. "
            "Correct the line and save the file as UTF-8."
        )
    at = next(place for place, character in enumerate(line) if not character.isascii())
    log.warning(
        f"{path} is not UTF-8, and is read as Windows-1252. If {line[max(at - 15, 0) : at + 15]!r} "
        f"in line {number} is garbled, save the file as UTF-8."
    )


@contextmanager
def open_text(path: Path, *, sample: bool = False) -> Iterator[TextIO]:
    """The file's text, with every kind of line ending as a line feed.

    A `sample` is for a look at the start: it reads no further, and tolerates bad bytes.
    """
    if not path.is_file():
        raise OfaxError(f"There is no file {path}. Check the path.")
    part = _first_beyond_ascii(path, whole=not sample)
    if part.startswith(_WORKBOOKS):
        raise OfaxError(
            f"{path} is a workbook or a zip. Export its sheet as CSV, or give its true ending."
        )
    found = chardet.detect(part, include_encodings=_ENCODINGS, max_bytes=MAX_LINE)
    encoding = found["encoding"] or "utf-8"
    if encoding == "Windows-1252" and not (sample or part.isascii()):
        _warn_of_guess(path)
    try:
        with path.open(encoding=encoding, errors="replace" if sample else "strict") as file:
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


def read_json(path: Path) -> Any:
    if path.is_file() and path.stat().st_size > MAX_JSON_BYTES:
        raise OfaxError(
            f"{path} is over {MAX_JSON_BYTES >> 30} GB. Save it as JSON Lines, or in parts."
        )
    with open_text(path) as file:
        return parse_json(file.read(), path)


def read_json_object(path: Path) -> dict[str, Any]:
    value = read_json(path)
    if not isinstance(value, dict):
        raise OfaxError(f"{path} must hold one JSON object, in curly brackets.")
    return value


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
