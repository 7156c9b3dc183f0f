"""Our attention functions, under the names by which transformers calls them."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ofax.models.vlm import cpu
from ofax.models.vlm.packing import Packing

OURS = "ofax"
_WINDOWS = "ofax_flash_windows"
"""Qwen-VL's tower loops over its windows, unless the name has "flash" in it."""


def use_our_attention(network: Any) -> None:
    """In place of transformers' `sdpa`, which it calls wherever it has nothing to add."""
    import transformers
    from transformers.masking_utils import sdpa_mask

    transformers.AttentionInterface.register(OURS, _attend)
    transformers.AttentionMaskInterface.register(OURS, sdpa_mask)
    if network.config._attn_implementation == "sdpa":
        network.set_attn_implementation(OURS)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if packing is None or not getattr(module, "is_causal", False):  # A tower is handed it too.
        return cpu.attend(module, query, key, value, attention_mask, **options)
    attention = functools.partial(cpu.attend, **options)
    return packing.attend(attention, module, query, key, value, attention_mask), None


@contextmanager
def windows_together(tower: Any) -> Iterator[None]:
    """Each layer of Qwen-VL's tower then takes all windows of all pictures in one call."""
    import transformers

    config = tower.config
    if not (config.model_type.startswith("qwen") and config._attn_implementation == OURS):
        yield
        return
    transformers.AttentionInterface.register(_WINDOWS, _Windows())
    config._attn_implementation = _WINDOWS
    try:
        yield
    finally:
        config._attn_implementation = OURS


class _Windows:
    """Pads them to one length. That needs no kernel beyond torch's own."""

    def __init__(self) -> None:
        self._layouts: dict[Tensor, tuple[Tensor, ...]] = {}

    def __call__(
        self, _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        """[1, heads, patches, size] to [patches, heads, size]"""
        bounds = options["cu_seq_lens_q"]
        if bounds not in self._layouts:
            self._layouts[bounds] = _layout(bounds)
        places, mask, results = self._layouts[bounds]
        query, key, value = (
            each[0].transpose(0, 1)[places].transpose(1, 2) for each in (query, key, value)
        )
        attended = nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask=mask, scale=options["scaling"]
        )
        return attended.transpose(1, 2)[results[0], results[1]], None


def _layout(bounds: Tensor) -> tuple[Tensor, ...]:
    """Each window's patches, which of those are real, and the window and column of each patch."""
    spans = torch.tensor(list(itertools.pairwise(bounds.tolist())))
    starts, ends = spans[:, :1], spans[:, 1:]
    places = starts + torch.arange(int((ends - starts).max()))
    is_real = places < ends
    tensors = torch.minimum(places, ends - 1), is_real[:, None, None], is_real.nonzero().T
    return tuple(tensor.to(bounds.device, non_blocking=True) for tensor in tensors)
