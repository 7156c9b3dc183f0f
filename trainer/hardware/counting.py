"""Counts the memory of any model's pass at its full size, without weights or arithmetic.

The weights are fake tensors, which have shapes and no data, and so is all that is computed from
them. What depends on the inputs alone, such as positions, masks and a picture's grid, is really
computed. So a model's own Python code takes the branches that it would take on a device.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ofax.common.hardware import autocast_dtype
from ofax.models.ofa.cpu.kernels import stock_kernels
from trainer.hardware.stand_ins import standing_in

_HOST = torch.device("cpu")
_MOST_DECIDING = 1 << 16
_NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class _LiveBytes(TorchDispatchMode):
    """Follows every tensor that an operation makes, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._now = 0
        self._storages: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = func(*args, **(kwargs or {}))
        except _NEEDS_DATA:  # A model looks at a value, as in a check or in routing to experts.
            args, kwargs = tree_map_only(fake_tensor.FakeTensor, _zeros, (args, kwargs))
            result = func(*args, **(kwargs or {}))
        if not any(returned.alias_info for returned in func._schema.returns):
            result = tree_map_only(fake_tensor.FakeTensor, _real_if_it_decides, result)
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor):
                    self._follow(tensor.untyped_storage())
        return result

    def _follow(self, storage: torch.UntypedStorage) -> None:
        if storage._cdata not in self._storages:
            self._storages.add(storage._cdata)
            self._now += storage.nbytes()
            self.peak = max(self.peak, self._now)
            weakref.finalize(storage, self._forget, storage._cdata, storage.nbytes())

    def _forget(self, key: int, size: int) -> None:
        self._storages.discard(key)
        self._now -= size


def _zeros(fake: Tensor) -> Tensor:
    return torch.zeros((), dtype=fake.dtype).expand(fake.shape)


def _real_if_it_decides(fake: Tensor) -> Tensor:
    """Tokens and truth values steer loops, which would never end on values that do not exist."""
    if fake.is_floating_point() or fake.is_complex() or fake.numel() > _MOST_DECIDING:
        return fake
    return torch.zeros(fake.shape, dtype=fake.dtype)


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Attention and dropout keep what a GPU's fused kernels keep, which is less than a CPU's."""
    attention, dropout = functional.scaled_dot_product_attention, functional.dropout
    vars(functional).update(scaled_dot_product_attention=_fused_attention, dropout=_fused_dropout)
    try:
        with stock_kernels():
            yield
    finally:
        vars(functional).update(scaled_dot_product_attention=attention, dropout=dropout)


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *_how: Any,
    **_options: Any,
) -> Tensor:
    """Only shapes count here, so causality, scale and dropout play no part."""
    dtype = autocast_dtype(_HOST) if torch.is_autocast_enabled("cpu") else query.dtype
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if attn_mask is not None:
        attn_mask = attn_mask.to(dtype).expand(*query.shape[:3], key.shape[2])
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(query, key, value, attn_mask, torch.is_grad_enabled())[0]


def _fused_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    return torch.native_dropout(input, p, True)[0] if p and training else input


def peak_bytes(model: nn.Module, work: Callable[[], object]) -> int:
    """The most that `work` holds at once, beyond the model. Its weights may be on `meta`."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

    def fake(tensor: Tensor) -> Tensor:
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype)

    def zeros(buffer: Tensor) -> Tensor:
        return torch.zeros(buffer.shape, dtype=buffer.dtype)

    with (
        warnings.catch_warnings(action="ignore"),
        standing_in(model, fake, zeros),
        _LiveBytes() as live,
    ):
        work()
    return live.peak
