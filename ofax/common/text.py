"""Text files as people really save them: any encoding, line ending and separator.

Every reader of JSON, JSON Lines and CSV goes through here.
"""

import csv
import functools
import io
import itertools
import json
import operator
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import chardet

from ofax.common.console import log
from ofax.errors import OfaxError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "cp1252")
_WORKBOOKS = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_FORMULA = re.compile(r"'*(\s*[=+@-]|[\t\r])")
_HARMLESS = re.compile(r"-(\d[\d.,]*[\w %°]*)?")
"""A dash, or a negative number with its unit, which no spreadsheet can run."""
TITLE_LINES = 20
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


def field_key(name: str) -> str:
    """What is left of a column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


Columns = Mapping[str, Sequence[str]]
"""Each column's name, and the headers under which it may stand."""


class Title(str):
    """A column's name, made unique as pandas does it. `written` is what its header says."""

    written: str


def unique_titles(header: Iterable[Any]) -> list[Title]:
    titles: dict[str, Title] = {}
    for place, cell in enumerate(header):
        written = "" if cell is None else str(cell).strip()
        name = written or f"Unnamed: {place}"
        free = (f"{name}.{number}" if number else name for number in itertools.count())
        title = Title(next(each for each in free if each not in titles))
        title.written = written
        titles[title] = title
    return list(titles.values())


def as_written(name: Any) -> str:
    return getattr(name, "written", str(name))


class MissingColumns(OfaxError):
    pass


def read_table(
    path: Path,
    required: Columns,
    optional: Columns | None = None,
    *,
    under_own_headers: bool = False,
) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells, from a CSV or its like.

    The header is the first line that has every required column, and it shows the separator. Rows
    hold the columns asked for, by their names; or all of them, under their own titles.
    """
    with open_text(path) as file:
        skipped, separator, titles = _find_header(file, path, required)
        header, places = list(map(field_key, titles)), {}
        for name, spellings in {**required, **(optional or {})}.items():
            found = [place for place, key in enumerate(header) if key in map(field_key, spellings)]
            if len(found) > 1 and not under_own_headers:
                raise OfaxError(f"{path}, line {skipped}: two columns could be {name}. Remove one.")
            if found:
                places[name] = found[0]
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # A cell may hold a picture.
        rows = csv.reader(file, delimiter=separator, strict=True, skipinitialspace=True)
        line, width = skipped + 1, max(places[name] for name in required) + 1
        if under_own_headers:
            places = {title: place for place, title in enumerate(unique_titles(titles))}
        named = max(place for place, title in enumerate(titles) if title.strip()) + 1
        first_line_with: dict[bool, int] = {}
        try:
            for cells in rows:
                if any(cell.strip() for cell in cells) and not _is_header(cells, header):
                    if len(cells) < width or any(cells[len(header) :]):
                        raise OfaxError(
                            f"{path}, line {line}: {len(cells)} cells under a header of "
                            f"{len(header)}. Fill in the row, and quote text that has a "
                            f"{separator!r} or a line break."
                        )
                    first_line_with.setdefault(any(cells[named:]), line)
                    if len(first_line_with) > 1:  # A column without a name is full, or empty.
                        raise OfaxError(
                            f"{path}, line {first_line_with[True]}: a cell stands under no header. "
                            f"Name that column, or quote text that has a {separator!r}."
                        )
                    cells += [""] * (len(header) - len(cells))
                    yield line, {name: cells[place] for name, place in places.items()}
                line = skipped + rows.line_num + 1
        except csv.Error as error:
            raise OfaxError(f"{path}, line {line}: {error}. Check that row's quotes.") from None


def _is_header(cells: list[str], header: list[str]) -> bool:
    """Files that were joined end to end repeat it."""
    return len(cells) == len(header) and all(map(operator.eq, map(field_key, cells), header))


def _find_header(file: TextIO, path: Path, columns: Columns) -> tuple[int, str, list[str]]:
    missing, likeliest = list(columns), list[str]()
    for number in range(1, TITLE_LINES + 1):
        line = file.readline(1 << 16)
        for separator in ",;\t|":
            titles = next(csv.reader([line], delimiter=separator), [])
            keys = set(map(field_key, titles))
            absent = [name for name in columns if not keys & set(map(field_key, columns[name]))]
            if not absent:
                return number, separator, titles
            if len(absent) < len(missing) or (len(likeliest) < 2 and len(titles) > 1):
                missing, likeliest = absent, titles
    wanted = "; ".join(" or ".join(columns[name]) for name in missing)
    found = f", only {', '.join(likeliest):.300}" if likeliest else ""
    raise MissingColumns(
        f"{path} has no column {', '.join(missing)}{found}. Add to its header: {wanted}."
    )


def as_cell(text: str) -> str:
    """Keeps a spreadsheet from running a text as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def from_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """CSV in which every text stays a text."""
    text = io.StringIO()
    cells = ([as_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text).writerows([map(as_cell, header), *cells])
    return text.getvalue()
