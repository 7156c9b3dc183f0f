"""Quicker routes to the same results on a CPU. On a GPU, and under torch.compile, each falls back
to the stock operation. docs/performance.md has the measurements behind them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ofax.hardware import prefers_onednn, product


def on_plain_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def in_cpu_fp32(x: Tensor) -> bool:
    return on_plain_cpu(x) and not torch.is_autocast_enabled("cpu")


def linear_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Those of a linear layer's input, weight and bias that are `needed`."""
    rows, inputs = grad.flatten(0, -2).contiguous(), x.flatten(0, -2).contiguous()
    weight_grad = None
    if needed[1]:  # oneDNN copies its first argument into row order, so that is the smaller.
        flip = prefers_onednn() and inputs.shape[1] < rows.shape[1] <= 4 * len(rows)
        weight_grad = (
            product(inputs.T, rows.T).T.contiguous() if flip else product(rows.T, inputs.T)
        )
    x_grad = product(rows, weight.T).view(x.shape) if needed[0] else None
    return x_grad, weight_grad, rows.sum(0) if needed[2] else None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return linear_gradients(grad, x, weight, ctx.needs_input_grad)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if in_cpu_fp32(x) and prefers_onednn():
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
