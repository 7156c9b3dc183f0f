"""An epoch's order in which rows about one picture come together. It depends on a key alone.

The epoch is cut into bins of N rows, which is what a micro-batch or a part of one takes. Each
picture fills as many bins as it can. The rows that are left over share the other bins, picture by
picture. Then the bins are shuffled.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

Places = NDArray[np.int64]


def _noise(count: int, key: str) -> NDArray[np.uint64]:
    """From no library's random generator, so that an upgrade cannot change a run's order."""
    return np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * count), "<u8")


def _shuffle(count: int, key: str) -> Places:
    return np.argsort(_noise(count, key), kind="stable")


def grouped_order(sizes: Places, together: int, start: int, key: str) -> Places:
    """`sizes` are the numbers of rows of each picture, whose rows are numbered in turn.

    `start` rows came before this epoch. Its first bin only fills up the last of those.
    """
    total = int(sizes.sum())
    pictures = np.repeat(np.arange(len(sizes)), sizes)
    turns = _shuffle(len(sizes), f"{key}/pictures")
    rows = np.lexsort((_noise(total, f"{key}/rows"), turns[pictures]))
    in_order = sizes[np.argsort(turns)]
    within = np.arange(total) - np.repeat(np.cumsum(in_order) - in_order, in_order)
    is_left_over = within >= np.repeat(in_order - in_order % together, in_order)
    whole, left = rows[~is_left_over], rows[is_left_over]
    first = -start % together
    if len(left) < first:
        whole, left = whole[together:], np.concatenate([left, whole[:together]])
    end = first + max(len(left) - first, 0) // together * together
    bins = np.concatenate([whole, left[first:end]]).reshape(-1, together)
    return np.concatenate(
        [left[:first], bins[_shuffle(len(bins), f"{key}/bins")].ravel(), left[end:]]
    )
