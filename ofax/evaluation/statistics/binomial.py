"""Exact bounds on a share of right answers (Clopper and Pearson), which count pictures."""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from ofax.evaluation.statistics import Array


def independent_rows(groups: Iterable[Hashable]) -> float:
    """Questions about one picture may all stand or fall together (Kish's effective size)."""
    sizes = np.array(list(Counter(groups).values()))
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def lower_bound(share: float, rows: float, risk: ArrayLike) -> Array:
    """The true share lies under it with a chance of at most `risk`."""
    from scipy.special import betaincinv

    hits = share * rows
    return betaincinv(hits, rows - hits + 1, risk) if hits > 0 else np.zeros_like(risk, float)


def plausible_shares(share: float, rows: float, count: int) -> Array:
    """In order. Their percentiles are the exact bounds, so they can stand in for resamplings."""
    places = np.linspace(0, 1, count)
    below = lower_bound(share, rows, places)
    above = 1 - lower_bound(1 - share, rows, 1 - places)
    return np.where(places < 0.5, below, above)
