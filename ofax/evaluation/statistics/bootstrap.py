"""Percentile intervals. Rows about one image are not independent, so whole images are resampled."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ofax.evaluation.statistics import Array, Estimator
from ofax.evaluation.statistics.binomial import independent_rows, plausible_shares

K = TypeVar("K")

SAMPLES = 1000
_AT_ONCE = 100
FEWEST_GROUPS = 10
"""With fewer, a percentile interval is far too narrow."""
_FEWEST_RARE = 4.5
"""So is a share's, with under five wrong rows, or under five right ones."""


def _weights(groups: Sequence[Hashable], samples: int, seed: int) -> Iterator[Array]:
    """Blocks [samples, rows] of how often each row is drawn."""
    numbers: dict[Hashable, int] = {}
    group_of_row = [numbers.setdefault(group, len(numbers)) for group in groups]
    rng, count = np.random.default_rng(seed), len(numbers)
    for start in range(0, samples, _AT_ONCE):
        draws = rng.multinomial(count, np.full(count, 1 / count), min(_AT_ONCE, samples - start))
        yield draws[:, group_of_row].astype(np.float64)


def resample(
    values: Callable[[Array], dict[K, Array]],
    groups: Sequence[Hashable],
    samples: int,
    seed: int = 0,
) -> dict[K, Array]:
    """Each figure on the data itself, at index 0, and then on each of `samples` resamplings."""
    blocks = [values(np.ones((1, len(groups)))), *map(values, _weights(groups, samples, seed))]
    drawn = {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
    if len(set(groups)) < FEWEST_GROUPS:
        for each in drawn.values():
            each[1:] = np.nan
    return drawn


def draw(
    estimators: Mapping[K, Estimator],
    groups: Sequence[Hashable],
    samples: int,
    seed: int = 0,
    side: int = 0,
) -> dict[K, Array]:
    """The same, of figures that may each rest on far fewer pictures than there are.

    Resampling shows too little where nearly all rows agree, or they are few. A share then gets
    exact bounds, which are independent between the two `side`s of a comparison.
    """
    drawn = resample(lambda w: {key: e(w) for key, e in estimators.items()}, groups, samples, seed)
    for key, estimator in estimators.items():
        values = drawn[key]
        pictures = list(itertools.compress(groups, estimator.rows))
        if len(set(pictures)) < FEWEST_GROUPS:
            values[1:] = np.nan
        rarer = min(values[0], 100 - values[0]) / 100 * len(pictures)
        if estimator.is_share and pictures and (rarer < _FEWEST_RARE or interval(values) is None):
            shares = plausible_shares(values[0] / 100, independent_rows(pictures), samples)
            values[1:] = 100 * np.random.default_rng([seed, side]).permutation(shares)
    return drawn


def estimate(values: Array | None) -> float | None:
    return None if values is None or np.isnan(values[0]) else float(values[0])


def interval(values: Array | None) -> list[float] | None:
    """The 95% interval. A figure that many resamplings lack rests on too few rows to have one.
    Nor is there one if all rows agree: resampling them cannot show how others would differ.
    """
    if values is None or len(values) < 2 or np.isnan(values[0]) or np.isnan(values).mean() > 0.05:
        return None
    low, high = map(float, np.nanpercentile(values[1:], [2.5, 97.5]))
    return [low, high] if high - low > 1e-3 else None
