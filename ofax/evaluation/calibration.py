"""Whether confidence can be trusted. An answer counts as right if it earns any credit.

Like the other metrics, each figure takes weights [samples, rows], and runs from 0 to 1.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ofax.evaluation.metrics import Array, Statistic
from ofax.evaluation.predictions import Row

NAMES = {"ece": "ECE", "auroc": "AUROC"}
BINS = 10


def judged(rows: Sequence[Row], credit: Callable[[Row], float]) -> tuple[Array, Array] | None:
    """Each row's confidence, and whether it is right. None unless every row has a confidence."""
    if not rows or any(row.confidence is None for row in rows):
        return None
    pairs = np.array([(row.confidence, credit(row) > 0) for row in rows], float)
    return pairs[:, 0], pairs[:, 1]


def bins_of(confidence: Array) -> Array:
    """[rows, BINS], with a 1 in each row's bin."""
    return np.eye(BINS)[np.minimum((confidence * BINS).astype(int), BINS - 1)]


def calibration(
    rows: Sequence[Row], credit: Callable[[Row], float]
) -> dict[str, Callable[[Array], Array]]:
    found = judged(rows, credit)
    return {"ece": _ece(*found), "auroc": _auroc(*found)} if found else {}


def _ece(confidence: Array, right: Array) -> Statistic:
    """The expected calibration error: the mean gap, over bins, between accuracy and confidence."""
    gaps = bins_of(confidence) * (right - confidence)[:, None]
    counts = np.column_stack([gaps, np.ones(len(right))])
    return Statistic(counts, lambda sums: np.abs(sums[:, :-1]).sum(1) / sums[:, -1])


def _auroc(confidence: Array, right: Array) -> Callable[[Array], Array]:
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
