"""softmax(scale·q·kᵀ + bias)·v, with one bias for the whole batch.

Shapes: B examples, H heads, Q queries, K keys, E head size.

    q [B, H, Q, E]    k, v [B, H, K, E]    bias [H, Q, K]    real [B, K], False where padded

The encoder has about a thousand positions, so a [B, H, Q, K] tensor would be the largest in the
model. Neither route builds one for its forward pass, or keeps one for its backward pass, except
torch's CPU fallback, which serves only short sequences.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ofax.hardware import prefers_onednn, product
from ofax.models.ofa.kernels import on_plain_cpu

TILED_FROM = 50_000 if prefers_onednn() else 250_000
"""The Q·K from which a CPU is quicker taking one head at a time."""

_FAR = -60_000.0  # Still finite in fp16.


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, real: Tensor | None, scale: float
) -> Tensor:
    if on_plain_cpu(q) and real is not None and bias[0].numel() >= TILED_FROM:
        with torch.autocast("cpu", enabled=False):
            return _Tiled.apply(q * scale, k, v, bias.to(q.dtype), real.sum(1).tolist())
    mask = bias[None].to(q.dtype)
    if real is not None and q.shape[2] == 1:  # One new token: the mask is smaller than the keys.
        mask = mask.masked_fill(~real[:, None, None], -torch.inf)
    elif real is not None:
        # Padding becomes one more channel of q·k, so the mask stays the same for every example.
        # Seven channels of zeros keep the head size a multiple of 8, as fused kernels need.
        extra = functional.pad((~real * _FAR)[:, None, :, None].to(k.dtype), (0, 7))
        k = torch.cat([k, extra.expand(-1, k.shape[1], -1, -1)], dim=3)
        q = functional.pad(q, (0, 8), value=1.0)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _tiles(
    q: Tensor, k: Tensor, bias: Tensor, lengths: list[int]
) -> Iterator[tuple[int, int, int, Tensor]]:
    """Each head's and example's attention weights [Q, its real keys], which stay in the cache."""
    for head in range(q.shape[1]):
        for row, length in enumerate(lengths):
            scores = product(q[row, head], k[row, head, :length].contiguous())
            yield row, head, length, scores.add_(bias[head, :, :length]).softmax(dim=1)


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
        for row, head, length, weights in _tiles(q, k, bias, lengths):
            output[row, head] = product(weights, v[row, head, :length].contiguous().T)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias = ctx.saved_tensors
        q_grad, k_grad, v_grad = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        bias_grad = torch.zeros_like(bias)
        for row, head, length, weights in _tiles(q, k, bias, ctx.lengths):
            keys, values = k[row, head, :length].contiguous(), v[row, head, :length].contiguous()
            weights_grad = product(grad[row, head], values)
            scores_grad = torch._softmax_backward_data(weights_grad, weights, 1, weights.dtype)
            bias_grad[head, :, :length] += scores_grad
            q_grad[row, head] = product(scores_grad, keys.T)
            k_grad[row, head, :length] = product(q[row, head].T, scores_grad.T).T
            v_grad[row, head, :length] = product(grad[row, head].T, weights.T).T
        return q_grad, k_grad, v_grad, bias_grad, None
