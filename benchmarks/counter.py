"""Counts what a GPU would be asked to do, while tensors without data stand in for its own."""

import warnings
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

_NO_KERNEL = {aten._unsafe_view, aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
READS: dict[Any, Callable[[Tensor], Any]] = {
    Tensor.item: lambda _: 1.0,
    Tensor.tolist: lambda tensor: [1.0] * len(tensor),
    Tensor.cpu: lambda tensor: tensor,
    Tensor.__bool__: lambda _: False,
    Tensor.__float__: lambda _: 1.0,
    Tensor.__int__: lambda _: 1,
}
"""The ways to read a tensor, and an answer for one that has no data."""


def stand_in_for_real_tensors() -> None:
    """Undoes, for this process, the ways in which torch treats fake tensors differently."""
    module: Any = torch.nn.Module
    module.to = lambda self, *_: self  # It cannot move them, and they need not move.
    del FakeTensor.tolist  # It would read each value alone.
    torch.utils._foreach_utils._foreach_supported_types.append(FakeTensor)
    warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")


class Operations(TorchDispatchMode):
    """Every operation that launches a kernel, the bytes reduced, and the peak of live tensors."""

    def __init__(self, *, has_data: bool = False) -> None:
        super().__init__()
        self._has_data = has_data
        self.counts: Counter[str] = Counter()
        self.waits = self.reduced_bytes = self.peak_bytes = self.live_bytes = 0
        self._live: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten._local_scalar_dense.default:  # A read that no Python method shows.
            self.waits += 1
            return func(*args) if self._has_data else 1
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            if "reduce" in func.__name__:
                tensors = tree_leaves(args[1] if "scatter" in func.__name__ else args[0])
                self.reduced_bytes += sum(tensor.nbytes for tensor in tensors)
        elif func.namespace == "aten" and not func.is_view:
            self.counts[func.__name__] += func.overloadpacket not in _NO_KERNEL
            if not func._schema.is_mutable:
                for tensor in tree_leaves(result):
                    if isinstance(tensor, Tensor):
                        self._track(tensor.untyped_storage())
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        if (key := storage._cdata) not in self._live:
            self._live.add(key)
            self.live_bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._release, key, storage.nbytes())

    def _release(self, key: int, size: int) -> None:
        self._live.discard(key)
        self.live_bytes -= size


class AsOnCuda(TorchFunctionMode):
    """Takes CUDA's kernels for attention and dropout, and counts the calls that wait for a GPU:
    reading a value, and building a tensor on it from the host's numbers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.waits = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention:
            q, k, v, mask = args
            mask = mask.expand(*q.shape[:3], k.shape[2])
            keeps = torch.is_grad_enabled()
            return aten._scaled_dot_product_efficient_attention(q, k, v, mask, keeps, **kwargs)[0]
        if func is torch.nn.functional.dropout:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        if func in (torch.tensor, torch.as_tensor) and "device" in kwargs:
            self.waits += 1
        elif func in READS:
            self.waits += 1
            return READS[func](args[0])
        return func(*args, **kwargs)
