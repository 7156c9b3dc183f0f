"""Percentile intervals. Rows about one image are not independent, so whole images are resampled."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ofax.evaluation.metrics import Array

K = TypeVar("K")

SAMPLES = 1000
_AT_ONCE = 100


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
    return {key: np.concatenate([block[key] for block in blocks]) for key in blocks[0]}


def estimate(values: Array | None) -> float | None:
    return None if values is None or np.isnan(values[0]) else float(values[0])


def interval(values: Array | None) -> list[float] | None:
    """The 95% interval. A figure that many resamplings lack rests on too few rows to have one."""
    if values is None or len(values) < 2 or np.isnan(values[0]) or np.isnan(values).mean() > 0.05:
        return None
    return [float(bound) for bound in np.nanpercentile(values[1:], [2.5, 97.5])]
