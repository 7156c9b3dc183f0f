"""A trial asks a question twice, with one thing changed. Faithfulness is measured over trials."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from ofax.evaluation.statistics import Array, Statistic
from ofax.records import Example, Prediction

_MOVED = 0.1


@dataclass(frozen=True)
class Trial:
    row: int
    """Which of the audited examples it is about."""
    example: Example
    said: Prediction
    change: str
    """In words."""
    then: Prediction
    pictures: Sequence[bytes] = ()
    """If they are what changed."""

    def changed(self, part: str) -> bool:
        """Whether any word of the answer, or of the explanation, did."""
        before, after = (
            getattr(p, part).lower().rstrip(".").split() for p in (self.said, self.then)
        )
        return before != after


@dataclass(frozen=True)
class Figure:
    statistic: Statistic
    """Its counts have a row for each audited example."""
    examples: int
    """How many of them it rests on."""


def _per_example(trials: Sequence[Trial], columns: Sequence[ArrayLike], size: int) -> Array:
    sums = np.zeros((size, 1 + len(columns)))
    np.add.at(
        sums, [trial.row for trial in trials], np.column_stack([np.ones(len(trials)), *columns])
    )
    return sums


def average(trials: Sequence[Trial], values: ArrayLike, size: int) -> Figure:
    statistic = Statistic(_per_example(trials, [values], size), lambda s: s[:, 1] / s[:, 0])
    return Figure(statistic, len({trial.row for trial in trials}))


def correlation(
    groups: Sequence[tuple[Sequence[Trial], ArrayLike, ArrayLike]], size: int
) -> Figure:
    """Pearson's, within each group of trials, pooled. It is undefined if a side never varies.

    The first side says how far an answer moved. Only examples in which one did bear on the result.
    """
    parts, rows = [], set[int]()
    for trials, first, second in groups:
        x, y = np.asarray(first, float), np.asarray(second, float)
        parts.append(_per_example(trials, [x, y, x * x, y * y, x * y], size))
        rows |= {trial.row for trial, moved in zip(trials, x, strict=True) if moved > _MOVED}

    def pooled(sums: Array) -> Array:
        count, *totals = sums.reshape(len(sums), -1, 6).transpose(2, 0, 1)
        x, y, xx, yy, xy = totals / count
        spreads = np.stack([(xx - x * x).sum(1), (yy - y * y).sum(1)])
        return (xy - x * y).sum(1) / np.sqrt(np.where(spreads > 1e-9, spreads, np.nan).prod(0))

    return Figure(Statistic(np.hstack(parts), pooled), len(rows))
