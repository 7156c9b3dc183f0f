"""The trunk's convolutions as matrix products, where a CPU is quicker that way in fp32.

A 1 x 1 convolution over channels-last pixels is a linear layer. A 3 x 3 one takes a quarter of the
multiplications by Winograd's F(4 x 4, 3 x 3), as in Lavin and Gray (2016):

    4 x 4 outputs = Aᵀ [(G filter Gᵀ) ⊙ (Bᵀ inputs B)] A        from 6 x 6 inputs

The first pays where products go to oneDNN, and the second where they go to MKL.

Shapes: N images, C channels in, K channels out, T tiles over all images.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ofax.hardware import prefers_onednn, product
from ofax.models.ofa.kernels import in_cpu_fp32, linear_gradients

WINOGRAD_FROM = 256, 2048
"""Channels, and pixels in all. With fewer, the transforms cost more than they save."""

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


def convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`conv` with another weight and a bias."""
    step, pixels = conv.stride[0], x.numel() // conv.in_channels
    if in_cpu_fp32(x) and prefers_onednn():
        if conv.kernel_size == (1, 1):
            return _Pointwise.apply(x[:, :, ::step, ::step] if step > 1 else x, weight, bias)
    elif in_cpu_fp32(x) and (conv.kernel_size, step) == ((3, 3), 1):
        channels_from, pixels_from = WINOGRAD_FROM
        if conv.in_channels >= channels_from and pixels >= pixels_from:
            return _Winograd.apply(x, weight, bias)
    return functional.conv2d(x, weight, bias, conv.stride, conv.padding)


def _channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _channels_first(x: Tensor) -> Tensor:
    """Detached, or autograd would take it for a view and forbid changing it in place."""
    return x.permute(0, 3, 1, 2).detach()


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _channels_first(product(_channels_last(x).contiguous(), weight.flatten(1), bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_grad, weight_grad, bias_grad = linear_gradients(
            _channels_last(grad), _channels_last(x), weight.flatten(1), ctx.needs_input_grad
        )
        return (
            None if x_grad is None else _channels_first(x_grad),
            None if weight_grad is None else weight_grad.view(weight.shape),
            bias_grad,
        )


@functools.cache
def _both_ways(matrix: tuple[tuple[int, ...], ...], divisor: int = 1) -> Tensor:
    """M·X·Mᵀ as one product with the flattened X."""
    rows = torch.tensor(matrix, dtype=torch.float64) / divisor
    return torch.kron(rows, rows).float()


def _tiles(x: Tensor, transform: Tensor, border: int) -> Tensor:
    """[N, C, rows, columns] to [36, T, C]: each 4 x 4 tile with its border, transformed."""
    side, (below, right) = 4 + 2 * border, (-length % 4 + border for length in x.shape[2:])
    padded = functional.pad(_channels_last(x), (0, 0, border, right, border, below))
    tiles = padded.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return (transform @ tiles.reshape(side**2, -1)).view(36, -1, x.shape[1])


def _image(products: Tensor, like: Tensor) -> Tensor:
    """[36, T, K] to [N, K, rows, columns]."""
    count, _, rows, columns = like.shape
    tiles = _both_ways(_A_T) @ products.flatten(1)
    tiles = tiles.view(4, 4, count, -(-rows // 4), -(-columns // 4), -1).permute(2, 3, 0, 4, 1, 5)
    whole = tiles.flatten(3, 4).flatten(1, 2)
    return _channels_first(whole[:, :rows, :columns].contiguous())


def _filters(weight: Tensor, transform: Tensor) -> Tensor:
    """[K, C, 3, 3] to [36, K, C]."""
    return (transform @ weight.reshape(-1, 9).T).view(36, *weight.shape[:2])


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        filters = _filters(weight, _both_ways(_G_TIMES_24, 24))
        return _image(_tiles(x, _both_ways(_B_T), 1) @ filters.mT, x).add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        a, b, g = _both_ways(_A_T), _both_ways(_B_T), _both_ways(_G_TIMES_24, 24)
        x_grad = _image(_tiles(grad, b, 1) @ _filters(weight, g.flip(1)), x)
        filters_grad = _tiles(grad, a.T, 0).mT @ _tiles(x, b, 1)
        weight_grad = (g.T @ filters_grad.flatten(1)).T.contiguous().view(weight.shape)
        return x_grad, weight_grad, grad.sum((0, 2, 3))
