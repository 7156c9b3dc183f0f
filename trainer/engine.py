"""The DeepSpeed engine around a backbone: one optimizer step, and whole weights on request."""

import copy
import logging
import math
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from ofax.common.hardware import is_gpu, reliable_kernels
from ofax.errors import OfaxError, abridge
from ofax.models.base import Adapter, Backbone, Gather
from ofax.models.batch import Batch
from ofax.models.store import (
    can_take_adapter,
    newer_notes,
    read_adapter,
    save_model,
    save_newer_adapter,
)
from trainer.distributed.ranks import Ranks
from trainer.hardware.zero import count_of, without_data
from trainer.objectives.base import Tallies
from trainer.objectives.module import LossModule
from trainer.optim import LossScale, new_optimizer
from trainer.run.folder import finite
from trainer.settings.config import TrainConfig

Tensors = Iterator[tuple[str, Tensor]]


def _import_deepspeed(device: torch.device) -> Any:
    if not is_gpu(device):
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    with redirect_stdout(sys.stderr):  # Its logger keeps the stream that it finds at import.
        import deepspeed
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's calls.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # ofax uses none of its compiled operators. Left unset, this would probe for nvcc, print a
    # warning for each operator, and then compile one that needs a C++ toolchain.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


@dataclass(frozen=True)
class Outcome:
    loss: float
    """The objective's, over all ranks. For likelihood, the mean over the step's target tokens."""
    grad_norm: float
    skipped: bool
    """The gradient was not finite, and the weights are as they were."""
    interrupted: bool
    """Some rank has been asked to stop."""
    tallies: Tallies
    """This rank's share of the step's other figures."""

    def as_row(self) -> dict[str, Any]:
        row = {"loss": finite(self.loss), "grad_norm": finite(self.grad_norm)}
        return {**row, "skipped": True} if self.skipped else row


class Engine:
    """Takes a model that is on its device, and a config whose precision is settled."""

    def __init__(
        self, model: Backbone, config: TrainConfig, ds_config: dict[str, Any], ranks: Ranks
    ) -> None:
        self.model, self.ranks = model, ranks
        self.parameters = sum(map(count_of, model.parameters()))
        self.trained_parameters = sum(p.numel() for p in model.parameters() if p.requires_grad)
        self.stage: int = ds_config["zero_optimization"]["stage"]
        self.precision: str = config.precision
        self.micro_batch_size: int = ds_config["train_micro_batch_size_per_gpu"]
        self._max_norm: float = ds_config["gradient_clipping"]
        # Only these show the optimizer the whole gradient of a rank at once, on the device.
        self._clips = self.stage < 3 and "offload_optimizer" not in ds_config["zero_optimization"]
        self._norm = torch.zeros((), device=ranks.device)
        self.loss_scale = LossScale() if self.precision == "fp16" else None
        self._library = deepspeed = _import_deepspeed(ranks.device)
        self._twin = None
        if self.stage == 3:
            model.keep_tower_whole(ranks.device)
            self._twin = without_data(model, lambda weight: weight.new_empty(0)).to(ranks.device)
            self._twin.hold_for_inference(self.precision)
        self.objective = config.objective_settings.build(model, config)
        self.optimizer: Any = new_optimizer(model, config)
        for block in model.blocks():
            deepspeed.utils.set_z3_leaf_module(block, True)
        with redirect_stdout(sys.stderr):
            deepspeed.init_distributed(torch.distributed.get_backend(), verbose=False)
            try:
                if self.stage == 3:  # One weight at a time, so no device ever holds them all.
                    deepspeed.zero.Init(model, config_dict_or_path=copy.deepcopy(ds_config))
                    model.to(ranks.device)
                self.deepspeed: Any = deepspeed.initialize(
                    model=LossModule(self.objective),
                    optimizer=self.optimizer,
                    config=copy.deepcopy(ds_config),
                )[0]
            except ValidationError as error:
                problems = [
                    f"{p['loc'][0] if p['loc'] else ''}: {p['msg']}" for p in error.errors()
                ]
                raise OfaxError(
                    f"Correct this in the DeepSpeed config:{abridge(problems)}"
                ) from None
        self.statistics = [
            buffer
            for module in model.modules()
            if isinstance(module, nn.BatchNorm2d) and module.training
            for buffer in module.buffers()
        ]
        if self.stage == 0 and ranks.count == 1:
            self.deepspeed.enable_backward_allreduce = False  # It would copy every gradient twice.
        if scale := self.loss_scale:
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_hook(lambda gradient: gradient / scale.value)

    def step(
        self, batches: Sequence[Batch], lr: float, stopping: Callable[[], int] = lambda: 0
    ) -> Outcome:
        """One optimizer step over this rank's micro-batches. Every rank calls it.

        The host waits for the device once, at the end. So it can queue work ahead of a GPU.
        """
        engine, device = self.deepspeed, self.ranks.device
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        statistics = [buffer.clone() for buffer in self.statistics]
        count = sum(map(self.objective.count, batches))
        tokens = self.ranks.sum(torch.full((), count, device=device))
        # DeepSpeed averages over ranks, and we want the sum.
        weight = self.ranks.count * (self.loss_scale.value if self.loss_scale else 1.0) / tokens
        parts = []
        with reliable_kernels(), self._own_clipping() if self._clips else nullcontext():
            for batch in self.model.processor.with_pixels(batches):
                losses = engine(batch.to(device))
                engine.backward(losses.sum() * weight, scale_wrt_gas=False)
                parts.append(losses.detach())
                engine.step()
        if not self._clips:
            applied = engine.was_step_applied()
            self._norm = torch.as_tensor(engine.get_global_grad_norm() if applied else torch.nan)
        losses = torch.cat(parts).double()
        total = losses.sum()
        sums = self.ranks.sum(torch.stack([total / tokens, torch.full_like(total, stopping())]))
        figures = torch.cat([sums, self._norm.to(sums).view(1), losses])
        mean_loss, signals, norm, *each = figures.tolist()
        if skipped := not math.isfinite(norm):
            for buffer, before in zip(self.statistics, statistics, strict=True):
                buffer.copy_(before)
        if self.loss_scale:
            self.loss_scale.update(skipped)
        return Outcome(mean_loss, norm, skipped, bool(signals), self.objective.tally(batches, each))

    @contextmanager
    def _own_clipping(self) -> Iterator[None]:
        """DeepSpeed reads the gradient's norm on the host, several times a step. Fused AdamW can
        clip and skip on the device instead. Checkpoints keep DeepSpeed's own settings.
        """
        zero, settings = self.deepspeed.optimizer, self.deepspeed._config

        def set_clipping(on: bool) -> None:
            settings.gradient_clipping = self._max_norm if on else 0.0
            if self.stage:
                zero.clip_grad, zero.compute_grad_norm = settings.gradient_clipping, on

        set_clipping(False)
        try:
            with self.optimizer.register_step_pre_hook(self._clip):
                yield
        finally:
            set_clipping(True)

    def _clip(self, optimizer: Any, *_: Any) -> None:
        held = (p.grad for group in optimizer.param_groups for p in group["params"])
        # In parts, because a CPU's sum of 60 million squares is 0.5% off.
        parts = [part for g in held if g is not None for part in g.flatten().split(1 << 20)]
        self._norm = nn.utils.get_total_norm(parts)
        if self.stage:
            self._norm = self.ranks.sum(self._norm.square()).sqrt()
        optimizer.found_inf = (~self._norm.isfinite()).float()  # The step then changes nothing.
        if self._max_norm:
            optimizer.grad_scale = ((self._norm + 1e-6) / self._max_norm).clamp(min=1)

    def gather(self, tensor: Tensor) -> Tensor:
        """A parameter's whole value. Every rank must ask for the same ones, in the same order."""
        if not hasattr(tensor, "ds_id"):
            return tensor.detach()
        with self._library.zero.GatheredParameters([tensor]):
            return tensor.detach().clone()

    def write_on_first(self, write: Callable[[Tensors], None], tensors: Tensors) -> None:
        """The first rank writes `tensors`. The others only help to `gather` each in its turn."""
        if self.ranks.first:
            write(tensors)
        else:
            for _ in tensors:
                pass

    def export(self, folder: Path, notes: Mapping[str, Any]) -> None:
        """Saves the fp32 model. Where only adapters have changed, `finish_export` must follow."""
        adapter = self.model.adapter(self.gather)
        if adapter and self.ranks.on_first(lambda: can_take_adapter(folder, notes["step"])):
            self.ranks.on_first(lambda: save_newer_adapter(self.model, folder, notes, adapter))
        else:
            self._save_whole(folder, notes, adapter, self.gather)

    def finish_export(self, folder: Path) -> None:
        """Merges any adapters that `export` left apart."""
        notes = self.ranks.on_first(lambda: newer_notes(folder))
        if notes and (adapter := self.ranks.on_first(lambda: read_adapter(folder))):
            self._save_whole(folder, notes, adapter, self.model.with_adapter(self.gather, adapter))

    def _save_whole(
        self, folder: Path, notes: Mapping[str, Any], adapter: Adapter | None, gather: Gather
    ) -> None:
        """It gathers one tensor at a time."""
        self.write_on_first(
            lambda tensors: save_model(self.model, folder, notes, tensors, adapter),
            self.model.tensors(gather),
        )

    @contextmanager
    def whole_model(self) -> Iterator[Backbone]:
        """The model as a plain module, which each rank may run as often as it likes.

        Under ZeRO-3 every module call is a collective, so ranks that generate texts of different
        lengths would hang. A twin without DeepSpeed's hooks borrows the gathered weights.
        """
        if self.ranks.count > 1:
            for buffer in self.statistics:  # They drift apart; the first rank's are the model's.
                torch.distributed.broadcast(buffer, 0)
        if self._twin is None:
            yield self.model
            return
        for ours, theirs in zip(self.model.buffers(), self._twin.buffers(), strict=True):
            theirs.data = ours.data
        try:
            for source, borrower in zip(
                self.model.parameters(), self._twin.parameters(), strict=True
            ):
                borrower.data = self.gather(source).to(borrower.dtype)
            yield self._twin
        finally:
            for borrower in self._twin.parameters():
                borrower.data = borrower.new_empty(0)

    def close(self) -> None:
        self.deepspeed.destroy()
