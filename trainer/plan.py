"""How much memory each rank needs under each ZeRO stage, and the quickest settings that fit."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from ofax.errors import OfaxError
from ofax.hardware import choose_precision
from ofax.models.footprint import Footprint, footprint
from trainer.config import TrainConfig
from trainer.ds_config import deepspeed_config
from trainer.ranks import Ranks
from trainer.run_folder import RunFolder

GIB = 2**30
STAGES = (0, 1, 2, 3)
HEADROOM = 0.9
"""A plan fits if it needs at most this share of the memory."""

_FIXED_BYTES = {"cpu": 1.15 * GIB, "cuda": 1.0 * GIB}
"""The libraries in a process, or CUDA's context and workspaces."""
_BERTSCORE_BYTES = 0.4 * GIB


@dataclass(frozen=True)
class Planner:
    ranks: int
    memory_gib: float
    device: str
    stages: tuple[int, ...] | None = None
    """The only stages to consider, as when a run has a checkpoint."""

    def footprint(self, config: TrainConfig) -> Footprint:
        return footprint(config, half=config.precision != "fp32")

    def needs(self, config: TrainConfig, model: Footprint) -> float:
        """The peak GiB of one rank, over training, the optimizer's step and validation."""
        zero = deepspeed_config(config, self.ranks)["zero_optimization"]
        trained, whole = 4.0 * model.trained, 4.0 * (model.trained + model.frozen)
        share, bucket = trained / self.ranks, min(4 * zero.get("reduce_bucket_size", 5e8), trained)
        # ZeRO keeps a master copy of its share, beside Adam's two moments.
        optimizer = 0 if "offload_optimizer" in zero and self.device == "cuda" else 3 * share
        activations = model.pass_bytes + config.micro_size(self.ranks) * model.example_bytes
        if zero["stage"] == 0:
            resident, passing = whole + 2 * trained, trained + activations
            stepping = trained + (min(trained, 2 * GIB) if self.ranks > 1 else 0)
        elif zero["stage"] == 1:
            resident, passing = whole + optimizer, trained + activations
            stepping = trained + share + 2 * bucket
        elif zero["stage"] == 2:
            resident, passing = whole + optimizer, 2 * share + 2 * bucket + activations
            stepping = 2 * share + 2 * bucket
        else:
            live = min(4 * zero.get("stage3_max_live_parameters", 1e9), whole)
            resident = whole / self.ranks + share + optimizer + bucket
            passing, stepping = live + activations, 3 * bucket
        resident += model.lasting_cache_bytes
        validating = 0.0
        if config.eval_every:  # Under ZeRO-3 every rank gathers the whole model to generate.
            resident += _BERTSCORE_BYTES
            validating = (
                (whole if zero["stage"] == 3 else 0)
                + activations / 2
                + model.validation_cache_bytes
            )
        return (_FIXED_BYTES[self.device] + resident + max(passing, stepping, validating)) / GIB

    def by_stage(self, config: TrainConfig) -> dict[int, float]:
        model, stages = self.footprint(config), STAGES[1:] if config.offload_optimizer else STAGES
        return {stage: self.needs(config.replace(zero_stage=stage), model) for stage in stages}

    def remedies(self, config: TrainConfig) -> Iterator[dict[str, Any]]:
        """Changes that save memory, from the one that costs the least speed."""
        share = config.batch_size // self.ranks
        micros = [size for size in range(config.micro_size(self.ranks), 0, -1) if share % size == 0]
        savers: list[dict[str, Any]] = [{}, {"activation_checkpointing": True}]
        if self.device == "cuda":
            savers.append({**savers[-1], "offload_optimizer": True})
        savers.append({**savers[-1], "eval_every": 0})
        for saver in savers:
            offloads = config.offload_optimizer or "offload_optimizer" in saver
            for micro in micros:
                for stage in self.stages or (
                    STAGES[1:] if self.ranks > 1 or offloads else STAGES[:1]
                ):
                    if stage or not offloads:
                        yield {"zero_stage": stage, "micro_batch_size": micro, **saver}

    def choose(
        self, config: TrainConfig, below: float = float("inf")
    ) -> tuple[dict[str, Any], float] | None:
        """The first remedy that fits, and needs less than `below` GiB, with what it needs."""
        models = {
            on: self.footprint(config.replace(activation_checkpointing=on)) for on in (False, True)
        }
        for changes in self.remedies(config):
            changed = config.replace(**changes)
            needed = self.needs(changed, models[changed.activation_checkpointing])
            if needed <= HEADROOM * self.memory_gib and needed < below:
                return changes, needed
        return None


def as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", str(value)]
    return shlex.join(words)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in str(error) for words in ("can't allocate memory", "out of memory", "bad_alloc")
    )


class OutOfMemory(OfaxError):
    """Says which settings would need less."""


@contextmanager
def advice_on_memory_errors(config: TrainConfig, ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise OutOfMemory(
            f"Rank {ranks.rank} ran out of memory. {reason}\n{_advice(config, ranks)}"
        ) from None


def _advice(config: TrainConfig, ranks: Ranks) -> str:
    memory = psutil.virtual_memory().total / ranks.count
    if ranks.device.type == "cuda":
        memory = torch.cuda.get_device_properties(ranks.device).total_memory
    folder, stages = RunFolder(config.run_folder), None
    if any(folder.checkpoints.glob("step-*")):  # A resume can move only between stages 1 and 2.
        stage = folder.info()["hardware"]["zero_stage"]
        config, stages = config.replace(zero_stage=stage), (1, 2) if stage in (1, 2) else (stage,)
    planner = Planner(ranks.count, memory / GIB, ranks.device.type, stages)
    config = config.replace(precision=choose_precision(config.precision, ranks.device))
    plan = f"ofax plan --model {config.model} --ranks {ranks.count} --memory-gb {memory / GIB:.0f}"
    try:
        chosen = planner.choose(
            config, below=HEADROOM * planner.needs(config, planner.footprint(config))
        )
    except OfaxError:
        chosen = None
    if chosen is None:
        return f"Use more ranks, a smaller model or a lower --resolution. Compare them with: {plan}"
    changes, needed = chosen
    return f"Add these flags, to need {needed:.1f} GiB: {as_flags(changes)}\nFor others: {plan}"
