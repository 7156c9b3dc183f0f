"""The switch, and products, casts and dropout. On a GPU, and under torch.compile, each is the stock
operation. docs/results.md has the measurements behind them.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ofax.common.hardware import fast_linear, has_avx512, has_onednn, is_gpu

_stock = False


@contextmanager
def stock_kernels() -> Iterator[None]:
    """Inside, a CPU takes the route that a GPU takes, so that it can be tested and counted."""
    global _stock
    before, _stock = _stock, True
    try:
        yield
    finally:
        _stock = before


def on_plain_cpu(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not is_gpu(x.device) and not _stock


def in_cpu_fp32(x: Tensor) -> bool:
    return on_plain_cpu(x) and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def cast_all(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """A GPU pays for each operation, so it casts them as one. A CPU pays for each copy."""
    if on_plain_cpu(tensors[0]):
        return [tensor.to(dtype) for tensor in tensors]
    joined = torch.cat([tensor.flatten() for tensor in tensors]).to(dtype)
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


def _weight_gradient(rows: Tensor, inputs: Tensor) -> Tensor:
    if has_avx512() and inputs.shape[1] < rows.shape[1] <= 4 * len(rows):
        # oneDNN copies its first argument into row order, so that is the smaller.
        return fast_linear(inputs.T, rows.T).T.contiguous()
    return fast_linear(rows.T, inputs.T)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return fast_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2).contiguous()
        return (
            fast_linear(rows, weight.T).view(x.shape) if needed[0] else None,
            _weight_gradient(rows, x.flatten(0, -2).contiguous()) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if in_cpu_fp32(x) and has_onednn():
        return _Linear.apply(x, weight, bias)
    return functional.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


def dropout(x: Tensor, rate: float) -> Tensor:
    """A CPU draws random numbers one at a time, so each 64-bit draw decides four values."""
    if not rate:
        return x
    if not on_plain_cpu(x) or x.numel() % 4:
        return functional.dropout(x, rate)
    draws = torch.empty(x.numel() // 4, dtype=torch.int64).random_(-(2**63), None)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    keep = draws.view(torch.int16).view(x.shape) >= dropped - 2**15
    return (x * keep).mul_(2**16 / (2**16 - dropped))
