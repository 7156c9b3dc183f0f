"""Whether confidence can be trusted, given each row's and whether it is right."""

from collections.abc import Callable

import numpy as np

from ofax.evaluation.statistics import Array, Statistic

BINS = 10


def bins_of(confidence: Array) -> Array:
    """[rows, BINS], with a 1 in each row's bin."""
    return np.eye(BINS)[np.minimum((confidence * BINS).astype(int), BINS - 1)]


def ece(confidence: Array, right: Array) -> Statistic:
    """The expected calibration error: the mean gap, over bins, between accuracy and confidence."""
    gaps = bins_of(confidence) * (right - confidence)[:, None]
    counts = np.column_stack([gaps, np.ones(len(right))])
    return Statistic(counts, lambda sums: np.abs(sums[:, :-1]).sum(1) / sums[:, -1])


def auroc(confidence: Array, right: Array) -> Callable[[Array], Array]:
    """The chance that a right answer has more confidence than a wrong one. A tie counts half."""
    order = np.argsort(confidence)
    starts = np.unique(confidence[order], return_index=True)[1]

    def area(weights: Array) -> Array:
        hits, misses = (
            np.add.reduceat((weights * kind)[:, order], starts, axis=1)
            for kind in (right, 1 - right)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            return (hits * (misses.cumsum(1) - misses / 2)).sum(1) / (hits.sum(1) * misses.sum(1))

    return area
