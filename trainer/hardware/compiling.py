"""Checks torch.compile against the plain route, on a real batch, before a run relies on it."""

import math
import time
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from ofax.common.console import log
from ofax.common.hardware import is_out_of_memory, reliable_kernels
from ofax.errors import OfaxError, first_line
from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.ofa.cpu.kernels import stock_kernels
from trainer.distributed.ranks import Ranks
from trainer.objectives.likelihood import Likelihood
from trainer.objectives.module import LossModule
from trainer.settings.config import TrainConfig

TOLERANCES = {"fp32": (1e-3, 0.05), "bf16": (5e-3, 0.3), "fp16": (5e-3, 0.3)}
"""The relative errors that rounding may cause: in the loss, and in any part's gradient."""
WORTHWHILE = 1.05
_TIMED_PASSES = 3


@dataclass(frozen=True)
class Comparison:
    loss_error: float
    gradient_error: float
    worst_part: str
    speed_up: float

    def disagreement(self, precision: str) -> str | None:
        loss, gradient = TOLERANCES[precision]
        if not self.loss_error <= loss:
            return f"its loss is {self.loss_error:.2%} off the plain route's"
        if not self.gradient_error <= gradient:
            return f"its gradient for {self.worst_part} is {self.gradient_error:.0%} off"
        return None


def adopt(model: Backbone, batch: Batch, config: TrainConfig, ranks: Ranks) -> bool:
    """Leaves the model compiled if that passes on every rank, and says what it chose.

    With --compile a failure is an error, and speed does not count.
    """
    log.info("Compiling, and checking the result against the plain route. This takes minutes.")
    try:
        found = compare(model, batch.to(ranks.device), config)
        problem = found.disagreement(config.precision)
        if not problem and not config.compile and found.speed_up < WORTHWHILE:
            problem = f"it is only {found.speed_up:.2f} times as fast"
    except torch._dynamo.exc.TorchDynamoException as error:
        problem = f"it failed ({first_line(error)})"
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        problem = "checking it ran out of memory"
    if problem := next(filter(None, ranks.gather(problem)), None):
        if config.compile:
            raise OfaxError(f"The compiled model cannot be used: {problem}. Pass --no-compile.")
        model.set_compiled(False)
        log.warning(f"Training goes on without the compiled model: {problem}.")
        return False
    log.info(
        f"Training uses the compiled model. It is {found.speed_up:.2f} times as fast, with the "
        f"same loss, and gradients within {found.gradient_error:.1%}."
    )
    return True


def compare(model: Backbone, batch: Batch, config: TrainConfig) -> Comparison:
    """Leaves the model compiled, and its weights and statistics as they were."""
    objective = LossModule(Likelihood(model, config))  # Every objective runs the same layers.
    buffers = [buffer.clone() for buffer in model.buffers()]
    try:
        # A CPU's own dropout would draw other numbers.
        with stock_kernels(), reliable_kernels():
            model.set_compiled(True)  # A backbone that cannot be compiled says so at once.
            their_loss, theirs, their_seconds = _measure(objective, batch)
            model.set_compiled(False)
            loss, gradients, seconds = _measure(objective, batch)
    finally:
        model.zero_grad()
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
    model.set_compiled(True)
    errors = _errors_by_part(gradients, theirs)
    worst = max(errors, key=errors.__getitem__)
    return Comparison(abs(their_loss / loss - 1), errors[worst], worst, seconds / their_seconds)


def _measure(objective: LossModule, batch: Batch) -> tuple[float, dict[str, Tensor], float]:
    """The loss, the gradients, and the seconds of the quickest pass after the first."""
    times = []
    for _ in range(1 + _TIMED_PASSES):
        objective.zero_grad()
        torch.manual_seed(0)
        began = time.perf_counter()
        (loss := objective(batch).sum()).backward()
        value = loss.item()  # A GPU does its work in order, so this waits for all of it.
        times.append(time.perf_counter() - began)
    named = objective.model.named_parameters()
    return value, {name: p.grad.cpu() for name, p in named if p.grad is not None}, min(times[1:])


def _errors_by_part(expected: dict[str, Tensor], found: dict[str, Tensor]) -> dict[str, float]:
    """A part is a layer or the like. A single tensor's gradient may be all rounding noise."""
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for name, gradient in expected.items():
        part = sums[".".join(name.split(".")[:-1][:3])]
        part[0] += (found.get(name, 0) - gradient).square().sum().item()
        part[1] += gradient.square().sum().item()
    floor = 1e-8 * sum(size for _, size in sums.values())
    errors = {name: math.sqrt(error / (size + floor)) for name, (error, size) in sums.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}
