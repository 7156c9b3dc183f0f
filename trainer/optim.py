"""The optimizer, the learning rate at each step, and fp16's loss scale."""

from dataclasses import dataclass

import torch
from torch import nn

from trainer.settings.groups import Schedule


def new_optimizer(model: nn.Module, schedule: Schedule) -> torch.optim.AdamW:
    """torch's fused AdamW works in every ZeRO stage, and unlike DeepSpeed's needs no compiler."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(
        trained, schedule.lr, (0.9, 0.999), 1e-8, schedule.weight_decay, fused=True
    )


def learning_rate(step: int, schedule: Schedule, last_step: int | None = None) -> float:
    """Up in a line over the warm-up, level, and down in a line to zero. Steps count from 1."""
    if step <= schedule.warmup_steps:
        return schedule.lr * step / schedule.warmup_steps
    zero_at = (last_step or schedule.max_steps) + bool(schedule.fit_schedule)
    falling = zero_at - schedule.warmup_steps
    if schedule.decay_steps:
        falling = min(falling, schedule.decay_steps + 1)
    return schedule.lr * min(zero_at - step, falling) / falling


@dataclass
class LossScale:
    """Keeps fp16 gradients from underflowing: halved at an overflow, doubled when none has come.

    DeepSpeed's own scaler for autocast is not used. Under ZeRO it clips gradients while they are
    still scaled, and an overflow never lowers its scale.
    """

    value: float = 65536.0
    """Starts at its highest. At 128, the position tables' gradients would lose 40% to underflow."""
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(self.value / 2, 1.0)
        elif self.good_steps % 500 == 0:
            self.value = min(self.value * 2, 65536.0)
