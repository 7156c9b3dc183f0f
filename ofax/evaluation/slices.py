"""The figures for each value of one of the user's columns."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ofax.common.csv_files import field_key
from ofax.errors import OfaxError
from ofax.evaluation.bootstrap import SAMPLES, estimate, interval, resample
from ofax.evaluation.measure import Measured
from ofax.evaluation.metrics import Statistic
from ofax.evaluation.predictions import Row
from ofax.readers.fields.cells import spelt
from ofax.records import best_of

BLANK = "(blank)"
MOST_VALUES = 200


def cells_of(row: Row) -> dict[str, Any]:
    """The columns by which rows can be sliced."""
    answer = best_of(row.gold_answers) or None
    return {"question": row.question, "answer": answer, **(row.columns or {})}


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
    rows: Sequence[Row], groups: Sequence[str], measured: Measured, accuracy: str, column: str
) -> dict[str, Any]:
    """The least accurate value comes first. Explanations are unfiltered."""
    values = np.array([value_in(row, column) for row in rows])
    whole = measured.accuracies[accuracy]
    found = {}
    for value in dict.fromkeys(values.tolist()):
        scored = (values == value) & measured.labelled
        drawn = None
        if scored.any():
            own = Statistic(whole.counts[scored], whole.formula)
            pictures = list(itertools.compress(groups, scored))
            drawn = resample(lambda w, own=own: {"": 100 * own(w)}, pictures, SAMPLES)[""]  # type: ignore[misc]
        figures = measured.values((values == value)[None].astype(float))
        found[value] = {
            "accuracy": estimate(drawn),
            "rows": int(scored.sum()),
            "interval": interval(drawn),
            "unfiltered": {
                n: estimate(v) for (view, n), v in figures.items() if view == "unfiltered"
            },
        }
    return dict(
        sorted(found.items(), key=lambda pair: (pair[1]["accuracy"] is None, pair[1]["accuracy"]))
    )
