"""Reads a CSV under any separator and title lines, and writes one that no spreadsheet can run."""

import csv
import io
import itertools
import operator
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from ofax.common.text import MAX_LINE, open_text
from ofax.errors import OfaxError

_FORMULA = re.compile(r"'*(\s*[=+@-]|[\t\r])")
_HARMLESS = re.compile(r"-(\d[\d.,]*[\w %°]*)?")
"""A dash, or a negative number with its unit, which no spreadsheet can run."""
TITLE_LINES = 20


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
