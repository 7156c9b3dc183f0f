"""OFA never adds positions to its hidden states. They bias the attention scores instead:

    score[h, i, j] = s·q[h, i]·k[h, j] + s·pq[h, i]·pk[h, j] + table[bucket(i, j), h]

with s = (2·head size)^-1/2. The last two terms do not depend on the example, so each is built
once, as [heads, queries, keys], and the whole batch shares it.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from ofax.models.ofa.config import MAX_GRID, MAX_POSITIONS

_EXACT = 128
_TEXT_BUCKETS = 4 * _EXACT - 1
_IMAGE_SPAN = 2 * MAX_GRID - 1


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
    return _TEXT_BUCKETS // 2 + (size if distance > 0 else -size)


@functools.cache
def _text_buckets(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        rows = torch.tensor([_bucket(d) for d in range(1 - MAX_POSITIONS, MAX_POSITIONS)])
        places = torch.arange(MAX_POSITIONS)
        return rows[places[:, None] - places + MAX_POSITIONS - 1].to(device)


class TextBias(nn.Embedding):
    """One layer's table of relative biases between tokens."""

    def __init__(self, heads: int) -> None:
        super().__init__(_TEXT_BUCKETS, heads)

    def forward(self, length: int) -> Tensor:  # type: ignore[override]
        """[H, length, length]"""
        buckets = _text_buckets(self.weight.device)[:length, :length]
        return self.weight.T.index_select(1, buckets.flatten()).unflatten(1, (length, length))


@functools.cache
def _grid_offsets(grid: int, device: torch.device) -> Tensor:
    """For each pair of a grid's rows, or of its columns, their offset's place in a table."""
    with torch.inference_mode(False):
        places = torch.arange(grid)
        return (places[:, None] - places + MAX_GRID - 1).flatten().to(device)


class ImageBias(nn.Embedding):
    """One layer's table of relative biases between patches. Its last three rows are never used."""

    def __init__(self, heads: int) -> None:
        super().__init__(_IMAGE_SPAN**2 + 3, heads)

    def forward(self, grid: int) -> Tensor:  # type: ignore[override]
        """[H, grid², grid²]

        A bucket is a row offset and a column offset. Looking up one after the other copies whole
        slices, which is far quicker, and more so backwards, than grid⁴ single lookups.
        """
        offsets = _grid_offsets(grid, self.weight.device)
        table = self.weight[: _IMAGE_SPAN**2].T.unflatten(1, (_IMAGE_SPAN, _IMAGE_SPAN))
        pairs = table.index_select(2, offsets).index_select(1, offsets)
        return pairs.view(-1, grid, grid, grid, grid).transpose(2, 3).reshape(-1, grid**2, grid**2)


class _AddOnTheDiagonal(torch.autograd.Function):
    """Autograd would copy the whole gradient for each of the two additions. Views of it do."""

    @staticmethod
    def forward(ctx: Any, absolute: Tensor, image: Tensor, text: Tensor) -> Tensor:
        ctx.patches = patches = image.shape[1]
        bias = absolute.clone()
        bias[:, :patches, :patches] += image
        bias[:, patches:, patches:] += text
        return bias

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        patches = ctx.patches
        return grad, grad[:, :patches, :patches], grad[:, patches:, patches:]


def encoder_bias(absolute: Tensor, image: Tensor, text: Tensor) -> Tensor:
    """Patches come first. Between a patch and a token there is no relative term."""
    return _AddOnTheDiagonal.apply(absolute, image, text)


def patch_ids(grid: int, device: torch.device) -> Tensor:
    """Each patch's row in the table of absolute image positions."""
    places = torch.arange(grid, device=device)
    return (MAX_GRID * places[:, None] + places + 1).flatten()
