"""The figures for each value of one of the user's columns."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ofax.common.csv_files import field_key
from ofax.errors import OfaxError
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics import Array, Estimator, share
from ofax.evaluation.statistics.bootstrap import SAMPLES, draw, estimate, interval
from ofax.readers.fields.cells import parse_written, spelt
from ofax.readers.rows import is_text
from ofax.results import Slice

BLANK = "(blank)"
MOST_VALUES = 200


def _cells(row: Row) -> dict[str, Any]:
    """What rows can be sliced by. A field within a cell goes by its path, and by its own name."""
    example = row.example
    cells = {"question": example.question, "answer": example.best_answer, **example.columns}
    waiting = list(example.columns.items())
    while waiting:
        path, cell = waiting.pop(0)
        inner = _structure(cell)
        for name, value in inner.items() if isinstance(inner, Mapping) else ():
            waiting.append((f"{path}.{name}", value))
            cells[f"{path}.{name}"] = value
            cells.setdefault(str(name), value)
    return cells


def _structure(cell: Any) -> Any:
    """A CSV holds a list or an object as a text."""
    is_written = isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))
    parsed = parse_written(cell) if is_written else None
    return parsed if isinstance(parsed, list | dict) else cell


def values_in(row: Row, column: str) -> list[str]:
    """A list of texts is a row's tags, and it is in the slice of each."""
    cells = _cells(row)
    alike = (cell for name, cell in cells.items() if field_key(name) == field_key(column))
    cell = cells.get(column, next(alike, None))
    tags = _structure(cell)
    items = tags if isinstance(tags, list) and all(map(is_text, tags)) else [cell]
    values = {str(spelt(item)).strip() for item in items if item is not None}
    return sorted(values - {""}) or [BLANK]


def check_columns(rows: Sequence[Row], columns: Sequence[str]) -> None:
    for column in columns:
        known = list(dict.fromkeys(name for row in rows for name in _cells(row)))
        if field_key(column) not in map(field_key, known):
            listed = ", ".join(known)
            raise OfaxError(f"The rows have no column {column!r}. Give --by one of {listed:.2000}.")
        values = len({value for row in rows for value in values_in(row, column)})
        if values > MOST_VALUES:
            raise OfaxError(
                f"The column {column!r} has {values:,} values, and --by takes up to {MOST_VALUES}. "
                "Group them in a column of their own."
            )


def places_by_value(rows: Sequence[Row], column: str) -> dict[str, list[int]]:
    places = defaultdict(list)
    for place, row in enumerate(rows):
        for value in values_in(row, column):
            places[value].append(place)
    return places


def slices(
    rows: Sequence[Row], credits: Array, unfiltered: Mapping[str, Estimator], column: str
) -> dict[str, Slice]:
    """The least accurate value comes first."""
    labelled = np.array([row.labelled for row in rows])
    found: dict[str, Slice] = {}
    for value, places in places_by_value(rows, column).items():
        weights = np.zeros((1, len(rows)))
        weights[0, places] = 1
        scored = labelled & (weights[0] > 0)
        pictures = [row.group for row in itertools.compress(rows, scored)]
        accuracy = share(credits[scored], labelled[scored])
        drawn = draw({"": accuracy}, pictures, SAMPLES)[""] if pictures else None
        found[value] = {
            "accuracy": estimate(drawn),
            "rows": len(pictures),
            "interval": interval(drawn),
            "unfiltered": {name: estimate(each(weights)) for name, each in unfiltered.items()},
        }
    ranks = {key: np.inf if s["accuracy"] is None else s["accuracy"] for key, s in found.items()}
    return {value: found[value] for value in sorted(found, key=ranks.__getitem__)}
