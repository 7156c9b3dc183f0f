"""Two quicker routes for bf16 on a CPU. Each gives the plain route's result, but for rounding."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ofax.common.hardware import autocast_dtype, has_native_bf16, has_onednn, is_gpu

_LONGEST = 2048
"""Beyond this many keys, the scores would take too much memory."""


def _applies(device: torch.device) -> bool:
    in_bf16 = not is_gpu(device) and autocast_dtype(device) == torch.bfloat16
    return in_bf16 and has_native_bf16(device) and has_onednn()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[B, heads, length, size] to [B, length, heads, size], as transformers' own functions.

    Two products and a softmax take a third to a half of the time of torch's fused kernel.
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    mask = attention_mask
    batch, heads, length, size = query.shape
    keys = key.shape[2]
    unusual = options.get("dropout") or any(
        options.get(n) is not None for n in ("softcap", "position_bias")
    )
    if (
        unusual
        or torch.compiler.is_compiling()
        or not (1 < length <= keys <= _LONGEST and _applies(query.device))
    ):
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    causal = options.get("is_causal")
    if mask is None and (getattr(module, "is_causal", True) if causal is None else causal):
        mask = torch.ones(1, 1, length, keys, dtype=torch.bool, device=query.device).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = mask.new_zeros(mask.shape, dtype=torch.bfloat16).masked_fill_(~mask, -1e30)

    def attended(rows: slice) -> Tensor:  # Heads that share their keys are one long query.
        queries = (query[rows] * (options.get("scaling") or size**-0.5)).reshape(
            -1, key.shape[1], heads // key.shape[1] * length, size
        )
        scores = (queries @ key[rows].contiguous().mT).view(-1, heads, length, keys)
        if mask is not None:
            scores = scores + mask.expand(batch, -1, -1, -1)[rows]
        shares = scores.softmax(-1).view(len(scores), key.shape[1], -1, keys)
        return (shares @ value[rows]).view(len(scores), heads, length, -1).transpose(1, 2)

    step = max(2**23 // (heads * length * keys), 1)
    return torch.cat([attended(slice(at, at + step)) for at in range(0, batch, step)]), None


@contextmanager
def fused_activations(tower: nn.Module, device: torch.device) -> Iterator[None]:
    """For a pass without gradients. Alone, SigLIP's GELU takes a third as long as its product."""
    blocks: list[Any] = [
        module
        for module in (tower.modules() if _applies(device) else ())
        if {*dict(module.named_children())} == {"fc1", "activation_fn", "fc2"}
        and type(module.activation_fn).__name__ == "GELUTanh"
    ]
    for block in blocks:
        block.forward = functools.partial(_fused, block)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _fused(block: Any, states: Tensor) -> Tensor:
    inputs = (tensor.bfloat16() for tensor in (states, block.fc1.weight, block.fc1.bias))
    return block.fc2(torch.ops.mkldnn._linear_pointwise(*inputs, "gelu", [], "tanh"))
