"""Long attention, a few heads at a time, so that its weights stay in the processor's cache."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ofax.common.hardware import fast_linear, has_avx512


def _products(a: Tensor, b: Tensor) -> Tensor:
    """a·bᵀ for each head."""
    return fast_linear(a[0], b[0])[None] if len(a) == 1 else a @ b.mT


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


class TiledAttention(torch.autograd.Function):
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
