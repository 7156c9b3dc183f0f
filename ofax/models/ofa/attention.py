"""softmax(scale·q·kᵀ + bias)·v, with one bias for the whole batch.

Shapes: B examples, H heads, Q queries, K keys, E head size.

    q [B, H, Q, E]    k, v [B, H, K, E]    bias [H, Q, K]    real [B, K], False where padded

The encoder has about a thousand positions, so a [B, H, Q, K] tensor would be the largest in the
model. Neither route builds one for its forward pass, or keeps one for its backward pass, except
torch's CPU fallback, which serves only short sequences.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from ofax.hardware import has_avx512, product
from ofax.models.ofa.kernels import on_plain_cpu

TILED_FROM = 50_000
"""The Q·K from which a CPU is quicker taking a few heads at a time."""

_FAR = -60_000.0  # Still finite in fp16.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Without cuDNN's, which builds a new plan for every length that it has not seen."""


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, real: Tensor | None, scale: float
) -> Tensor:
    if on_plain_cpu(q) and real is not None and bias[0].numel() >= TILED_FROM:
        return _Tiled.apply(q * scale, k, v, bias, real.sum(1).tolist())
    mask = bias[None]
    if real is not None and q.shape[2] == 1:  # One new token: the mask is smaller than the keys.
        mask = mask.masked_fill(~real[:, None, None], -torch.inf)
    elif real is not None:
        # Padding becomes one more channel of q·k, so the mask stays the same for every example.
        # Seven channels of zeros keep the head size a multiple of 8, as fused kernels need.
        extra = functional.pad((~real * _FAR)[:, None, :, None].to(k.dtype), (0, 7))
        k = torch.cat([k, extra.expand(-1, k.shape[1], -1, -1)], dim=3)
        q = functional.pad(q, (0, 8), value=1.0)
    with sdpa_kernel(_BACKENDS):
        return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def aligned(length: int, like: Tensor) -> int:
    """How long to pad a sequence. The fused kernel copies a bias whose rows are not whole
    multiples of 8, and a compiled graph would need a variant for those.
    """
    return length if on_plain_cpu(like) else length + -length % 8


def _products(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ for each head."""
    return product(a[0], b[0])[None] if len(a) == 1 else a @ b.mT


class _Tile(NamedTuple):
    """Some queries of a few heads of one example: few enough that `weights` stay in the cache."""

    queries: tuple[int, slice, slice]
    keys: tuple[int, slice, slice]
    weights: Tensor


def _tiles(q: Tensor, k: Tensor, bias: Tensor, lengths: list[int]) -> Iterator[_Tile]:
    """MKL gives each thread a head of its own. oneDNN shares one among them."""
    heads_at_once, queries_at_once = (1, 2048) if has_avx512() else (torch.get_num_threads(), 480)
    for heads in _slices(q.shape[1], heads_at_once):
        for row, length in enumerate(lengths):
            keys = k[row, heads, :length].contiguous()
            for queries in _slices(q.shape[2], queries_at_once):
                scores = _products(q[row, heads, queries], keys).add_(bias[heads, queries, :length])
                yield _Tile((row, heads, queries), (row, heads, slice(length)), scores.softmax(2))


def _slices(total: int, at_most: int) -> list[slice]:
    size = math.ceil(total / math.ceil(total / at_most))
    return [slice(start, start + size) for start in range(0, total, size)]


class _Tiled(torch.autograd.Function):
    """torch's fused CPU kernel gives the bias no gradient. This one does, and recomputes the
    attention weights in the backward pass rather than keeping them.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, lengths: list[int]
    ) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.lengths = lengths
        output = torch.empty_like(q)
        if has_avx512():
            for queries, keys, weights in _tiles(q, k, bias, lengths):
                output[queries] = _products(weights, v[keys].contiguous().mT)
            return output
        for row, length in enumerate(lengths):
            output[row] = functional.scaled_dot_product_attention(
                q[row, None],
                k[row, None, :, :length],
                v[row, None, :, :length],
                bias.detach()[None, ..., :length],
                scale=1,
            )[0]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias = ctx.saved_tensors
        q_grad, k_grad, v_grad = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        bias_grad = torch.zeros_like(bias)
        for queries, keys, weights in _tiles(q, k, bias, ctx.lengths):
            weights_grad = _products(grad[queries], v[keys].contiguous())
            scores_grad = torch._softmax_backward_data(weights_grad, weights, 2, weights.dtype)
            bias_grad[queries[1], queries[2], keys[2]].add_(scores_grad)
            q_grad[queries] = _products(scores_grad, k[keys].contiguous().mT)
            k_grad[keys].add_(_products(q[queries].mT, scores_grad.mT).mT)
            v_grad[keys].add_(_products(grad[queries].mT, weights.mT).mT)
        return q_grad, k_grad, v_grad, bias_grad, None
