"""softmax(scale·q·kᵀ + bias)·v, with one bias for the whole batch.

Shapes: B examples, H heads, Q queries, K keys, E head size.

    q [B, H, Q, E]    k, v [B, H, K, E]    bias [H, Q, K]    real [B, K], False where padded
"""

import torch
from torch import Tensor
from torch.nn import functional


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, real: Tensor | None, scale: float
) -> Tensor:
    mask = bias[None].to(q.dtype)
    if real is not None:
        mask = mask.masked_fill(~real[:, None, None], -torch.inf)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
