"""Runs a training pass while other tensors stand in for a model's weights.

The trial on a device and the plan's count both do so. Gradients are dropped as they arrive:
`trainer.hardware.zero` accounts for those, since each ZeRO stage keeps them in its own way.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ofax.common.hardware import reliable_kernels
from ofax.models.base import Backbone
from ofax.models.batch import Batch
from trainer.objectives.module import LossModule
from trainer.settings.config import TrainConfig
from trainer.settings.ds_config import stated_stage


@contextmanager
def standing_in(
    model: nn.Module, for_weight: Callable[[Tensor], Tensor], for_buffer: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    """Afterwards the model has its own weights and buffers again, untouched."""
    originals: list[tuple[dict[str, Any], str, Tensor]] = []
    stand_ins: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
    try:
        for module in model.modules():
            kinds: list[Any] = [(module._parameters, for_weight), (module._buffers, for_buffer)]
            for slots, make in kinds:
                for name, tensor in slots.items():
                    if tensor is None:
                        continue
                    if tensor not in stand_ins:
                        stand_ins[tensor] = _like(tensor, make(tensor))
                    originals.append((slots, name, tensor))
                    slots[name] = stand_ins[tensor]
        yield
    finally:
        for slots, name, tensor in originals:
            slots[name] = tensor


def _like(original: Tensor, value: Tensor) -> Tensor:
    if value is original or not isinstance(original, nn.Parameter):
        return value
    weight = nn.Parameter(value, original.requires_grad)
    if weight.requires_grad:
        weight.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    return weight


@contextmanager
def _as_under_zero_3() -> Iterator[None]:
    """DeepSpeed then puts its own `linear` in torch's place, which keeps no lowered weight."""
    usual = functional.linear
    vars(functional).update(
        linear=lambda input, weight, bias=None: _Linear.apply(input, weight, bias)
    )
    try:
        yield
    finally:
        vars(functional).update(linear=usual)


class _Linear(torch.autograd.Function):
    """It needs the memory that DeepSpeed's does. Importing that would settle its device."""

    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(input, weight)
        output = input @ weight.t()
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = context.saved_tensors
        of_input, of_weight, of_bias = context.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            gradient @ weight.to(gradient.dtype) if of_input else None,
            rows.t() @ input.reshape(len(rows), -1).to(gradient.dtype) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def training_pass(model: Backbone, config: TrainConfig, batch: Batch, device: Any) -> None:
    """Forward and backward, at the most that the run's objective could make of this batch."""
    objective = config.objective_settings.build(model, config)
    with reliable_kernels(), _as_under_zero_3() if stated_stage(config) == 3 else nullcontext():
        LossModule(objective)(objective.largest(batch).to(device)).sum().backward()
