"""A 3 x 3 convolution in a quarter of the multiplications: Lavin and Gray's F(4 x 4, 3 x 3).

    4 x 4 outputs = Aᵀ [(G filter Gᵀ) ⊙ (Bᵀ inputs B)] A        from 6 x 6 inputs

Shapes: N images, C channels in, K channels out, T tiles over all images.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

_B_T = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_G_TIMES_24 = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_A_T = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


@functools.cache
def _both_ways(matrix: tuple[tuple[int, ...], ...], divisor: int = 1) -> Tensor:
    """M·X·Mᵀ as one product with the flattened X."""
    rows = torch.tensor(matrix, dtype=torch.float64) / divisor
    return torch.kron(rows, rows).float()


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    """One small product per tile stays in the cache, which one long product would not."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)


def _tiles(x: Tensor, transform: Tensor, border: int) -> Tensor:
    """[N, C, rows, columns] to [36, T, C]: each 4 x 4 tile with its border, transformed."""
    side, (below, right) = 4 + 2 * border, (-length % 4 + border for length in x.shape[2:])
    padded = functional.pad(x.permute(0, 2, 3, 1), (0, 0, border, right, border, below))
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).movedim(3, 5)
    return _each(transform, tiles.reshape(-1, side**2, x.shape[1])).transpose(0, 1)


def convolve(x: Tensor, weight: Tensor, *, flip: bool = False) -> Tensor:
    """With a padding of 1. `flip` turns the filters by half a circle."""
    (count, _, rows, columns), g = x.shape, _both_ways(_G_TIMES_24, 24)
    filters = _each(g.flip(1) if flip else g, weight.flatten(2).mT.contiguous())  # [K, 36, C]
    products = _tiles(x, _both_ways(_B_T), 1) @ filters.permute(1, 2, 0)
    tiles = _each(_both_ways(_A_T), products.transpose(0, 1))  # [T, 16, K]
    tiles = tiles.view(count, -(-rows // 4), -(-columns // 4), 4, 4, -1).transpose(2, 3)
    whole = tiles.flatten(3, 4).flatten(1, 2)[:, :rows, :columns]
    return whole.contiguous().permute(0, 3, 1, 2)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """[K, C, 3, 3]"""
    products = _tiles(grad, _both_ways(_A_T).T, 0).mT @ _tiles(x, _both_ways(_B_T), 1)
    filters = _each(_both_ways(_G_TIMES_24, 24).T, products.transpose(0, 1))  # [K, 9, C]
    return filters.mT.contiguous().unflatten(2, (3, 3))
