"""The figures for each value of one of the user's columns."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ofax.common.csv_files import field_key
from ofax.errors import OfaxError
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics import Array, Estimator, mean
from ofax.evaluation.statistics.bootstrap import SAMPLES, draw, estimate, interval
from ofax.readers.fields.cells import spelt
from ofax.results import Slice

BLANK = "(blank)"
MOST_VALUES = 200


def cells_of(row: Row) -> dict[str, Any]:
    """The columns by which rows can be sliced."""
    example = row.example
    return {"question": example.question, "answer": example.best_answer, **example.columns}


def value_in(row: Row, column: str) -> str:
    cells = cells_of(row)
    cell = cells.get(
        column, next((c for n, c in cells.items() if field_key(n) == field_key(column)), None)
    )
    return BLANK if cell is None else str(spelt(cell)).strip() or BLANK


def check_columns(rows: Sequence[Row], columns: Sequence[str]) -> None:
    known = list(dict.fromkeys(name for row in rows for name in cells_of(row)))
    for column in columns:
        if field_key(column) not in map(field_key, known):
            raise OfaxError(
                f"The rows have no column {column!r}. Give --by one of {', '.join(known)}."
            )
        values = len({value_in(row, column) for row in rows})
        if values > MOST_VALUES:
            raise OfaxError(
                f"The column {column!r} has {values:,} values, and --by takes up to {MOST_VALUES}. "
                "Group them in a column of their own."
            )


def slices(
    rows: Sequence[Row], credits: Array, unfiltered: Mapping[str, Estimator], column: str
) -> dict[str, Slice]:
    """The least accurate value comes first."""
    values = np.array([value_in(row, column) for row in rows])
    labelled = np.array([row.labelled for row in rows])
    found: dict[str, Slice] = {}
    for value in dict.fromkeys(values.tolist()):
        inside = values == value
        scored = inside & labelled
        pictures = [row.group for row in itertools.compress(rows, scored)]
        accuracy = mean(credits[scored]).over(scored[scored])
        drawn = draw({"": accuracy}, pictures, SAMPLES)[""] if pictures else None
        found[value] = {
            "accuracy": estimate(drawn),
            "rows": len(pictures),
            "interval": interval(drawn),
            "unfiltered": {
                name: estimate(each(1.0 * inside[None])) for name, each in unfiltered.items()
            },
        }
    ranks = {
        value: np.inf if s["accuracy"] is None else s["accuracy"] for value, s in found.items()
    }
    return {value: found[value] for value in sorted(found, key=ranks.__getitem__)}
