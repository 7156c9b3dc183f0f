"""A figure is counts for each row, and a formula over their sum.

In that form it is computed once, and then any subset or resampling of the rows is a weighted sum.
Weights are [samples, rows], and give a value for each sample.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Estimator:
    compute: Callable[[Array], Array]
    rows: Mask
    """Those that the figure rests on."""
    scale: float = 100
    is_share: bool = False
    """Of rows, each right or wrong. Then it has an interval however few they are."""

    def __call__(self, weights: Array) -> Array:
        return self.scale * self.compute(weights * self.rows)


@dataclass(frozen=True)
class Statistic:
    counts: Array  # [rows, k]
    formula: Callable[[Array], Array]  # Sums [samples, k] to values [samples].
    refit: Callable[[tuple[int, ...]], "Statistic"] | None = None
    """If the counts depend on which rows are scored together."""

    def __call__(self, weights: Array) -> Array:
        """NaN where the weights are all zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(weights.any(axis=1), self.formula(weights @ self.counts), np.nan)

    def over(self, rows: Mask, scale: float = 100) -> Estimator:
        fitted = self.refit(tuple(np.flatnonzero(rows).tolist())) if self.refit else self
        return Estimator(fitted, rows, scale)


def mean(values: ArrayLike, counted: ArrayLike = 1) -> Statistic:
    """A row that is not `counted` must have the value 0."""
    counts = np.column_stack(np.broadcast_arrays(values, counted)).astype(np.float64)
    return Statistic(counts, lambda sums: sums[:, 0] / sums[:, 1])


def share(credits: Array, rows: Mask) -> Estimator:
    return Estimator(mean(credits), rows, is_share=True)
