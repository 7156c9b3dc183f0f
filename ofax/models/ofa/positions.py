"""OFA never adds positions to its hidden states. They bias the attention scores instead:

    score[h, i, j] = s·q[h, i]·k[h, j] + s·pq[h, i]·pk[h, j] + table[bucket(i, j), h]

with s = (2·head size)^-1/2. The last two terms do not depend on the example, so each is built
once, as [heads, queries, keys], and the whole batch shares it.
"""

import functools
import math

import torch
from torch import Tensor

from ofax.models.ofa.config import MAX_GRID, MAX_POSITIONS

_EXACT = 128
TEXT_BUCKETS = 4 * _EXACT - 1
_IMAGE_SPAN = 2 * MAX_GRID - 1
IMAGE_BUCKETS = _IMAGE_SPAN**2 + 3


def score_scale(width: int, heads: int) -> float:
    return (2 * width // heads) ** -0.5


def absolute_bias(queries: Tensor, keys: Tensor, heads: int) -> Tensor:
    """Projected positions [Q, D] and [K, D] to [H, Q, K]."""
    q = queries.unflatten(1, (heads, -1)).transpose(0, 1) * score_scale(queries.shape[1], heads)
    return q @ keys.unflatten(1, (heads, -1)).permute(1, 2, 0)


def _bucket(distance: int) -> int:
    """Distances up to 128 have a row each. Longer ones share rows, on a logarithmic scale."""
    size = abs(distance)
    if size > _EXACT:
        growth = math.log(size / _EXACT) / math.log((MAX_POSITIONS - 1) / _EXACT)
        size = _EXACT + math.ceil((_EXACT - 1) * growth)
    return TEXT_BUCKETS // 2 + (size if distance > 0 else -size)


@functools.cache
def _text_buckets(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        rows = torch.tensor([_bucket(d) for d in range(1 - MAX_POSITIONS, MAX_POSITIONS)])
        places = torch.arange(MAX_POSITIONS)
        return rows[places[:, None] - places + MAX_POSITIONS - 1].to(device)


def text_bias(table: Tensor, length: int) -> Tensor:
    """A layer's table [buckets, H] to [H, length, length]."""
    buckets = _text_buckets(table.device)[:length, :length]
    return table.T.index_select(1, buckets.flatten()).unflatten(1, (length, length))


def image_bias(table: Tensor, grid: int) -> Tensor:
    """A layer's table [buckets, H] to [H, grid², grid²].

    A bucket is a row offset and a column offset. Looking up one after the other copies whole
    slices, which is far quicker, and more so backwards, than grid⁴ single lookups.
    """
    places = torch.arange(grid, device=table.device)
    offsets = (places[:, None] - places + MAX_GRID - 1).flatten()
    by_offset = table[: _IMAGE_SPAN**2].T.unflatten(1, (_IMAGE_SPAN, _IMAGE_SPAN))
    pairs = by_offset.index_select(2, offsets).index_select(1, offsets)
    return pairs.view(-1, grid, grid, grid, grid).transpose(2, 3).reshape(-1, grid**2, grid**2)


def patch_ids(grid: int, device: torch.device) -> Tensor:
    """Each patch's row in the table of absolute image positions."""
    places = torch.arange(grid, device=device)
    return (MAX_GRID * places[:, None] + places + 1).flatten()
