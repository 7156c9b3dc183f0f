"""softmax(scale·q·kᵀ + bias)·v, with one bias for the whole batch.

Shapes: B examples, H heads, Q queries, K keys, E head size.

    q [B, H, Q, E]    k, v [B, H, K, E]    bias [H, Q, K]
    attention_mask [B, K], False where padded

The encoder has about a thousand positions, so a [B, H, Q, K] tensor would be the largest in the
model. Neither route builds one for its forward pass, or keeps one for its backward pass, except
torch's CPU fallback, which serves only short sequences.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ofax.models.ofa.cpu.kernels import on_plain_cpu
from ofax.models.ofa.cpu.tiled_attention import TiledAttention

TILED_FROM = 50_000
"""The Q·K from which a CPU is quicker taking a few heads at a time."""

_FAR = -60_000.0  # Still finite in fp16.
_CHANNELS = 8  # Fused kernels need a head size that is a multiple of it.


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, attention_mask: Tensor | None, scale: float
) -> Tensor:
    if on_plain_cpu(q) and attention_mask is not None and bias[0].numel() >= TILED_FROM:
        return TiledAttention.apply(q * scale, k, v, bias, attention_mask.sum(1).tolist())
    mask = bias[None]
    if attention_mask is not None and q.shape[2] == 1:
        # For one new token, a mask for each example is smaller than the keys.
        mask = mask.masked_fill(~attention_mask[:, None, None], -torch.inf)
    elif attention_mask is not None:
        # Padding becomes further channels of q·k, so the mask stays the same for every example.
        extra = k.new_full((k.shape[0], 1, k.shape[2], _CHANNELS), _FAR / _CHANNELS)
        extra.masked_fill_(attention_mask[:, None, :, None], 0)
        k = torch.cat([k, extra.expand(-1, k.shape[1], -1, -1)], dim=3)
        q = functional.pad(q, (0, _CHANNELS), value=1.0)
    return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)


def aligned(length: int, like: Tensor) -> int:
    """How long to pad a sequence. The fused kernel copies a bias whose rows are not whole
    multiples of 8, and a compiled graph would need a variant for those.
    """
    return length if on_plain_cpu(like) else length + -length % 8
