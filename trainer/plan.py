"""How much memory each rank needs under each ZeRO stage, and the quickest settings that fit."""

import itertools
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch

from ofax.common.hardware import choose_precision
from ofax.errors import OfaxError
from ofax.models.footprint import Footprint, footprint
from ofax.models.vlm.vision import CAPACITY
from ofax.predict import BATCH_SIZE
from trainer.config import TrainConfig
from trainer.distributed.ranks import Ranks
from trainer.ds_config import deepspeed_config, stated_stage
from trainer.run_folder import RunFolder

GIB = 2**30
STAGES: tuple[int, ...] = (0, 1, 2, 3)
HEADROOM = 0.9
"""A plan fits if it needs at most this share of the memory."""

FIXED_BYTES = {"cpu": 1.15 * GIB, "cuda": 1.0 * GIB}
"""The libraries in a process, or CUDA's context and workspaces."""
LAST_RESORTS = (
    "Use more ranks or a smaller model. OFA also takes a lower --resolution, and a transformers "
    "model --lora, --quantize 4bit or --max-pixels."
)
_BERTSCORE_BYTES = 0.4 * GIB
_BUSY_FROM = 4
"""To keep a micro-batch of at least this, a higher stage's communication is worth its cost."""


@dataclass(frozen=True)
class Planner:
    ranks: int
    memory_gib: float
    device: str

    def footprint(self, config: TrainConfig) -> Footprint:
        return footprint(config, config.precision != "fp32", config.replies)

    def needs(self, config: TrainConfig, model: Footprint) -> float:
        """The peak GiB of one rank, over training, the optimizer's step and validation."""
        zero = deepspeed_config(config, self.ranks)["zero_optimization"]
        trained = 4.0 * model.trained
        whole = trained + model.frozen_bytes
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
        if self.device == "cpu":
            seen = config.max_steps * config.batch_size / self.ranks
            resident += min(seen * model.remembered_bytes, CAPACITY) + model.staged_bytes
        generating = 0.0
        if config.eval_every or config.reward:  # For that, ZeRO-3 gathers the whole model.
            resident += _BERTSCORE_BYTES
            # On a GPU, batches shrink to what is free.
            batch = BATCH_SIZE if self.device == "cpu" else config.micro_size(self.ranks)
            generating = (
                model.gathered_bytes * (zero["stage"] == 3)
                + batch * model.generation_bytes
                + model.validation_cache_bytes
            )
        return (FIXED_BYTES[self.device] + resident + max(passing, stepping, generating)) / GIB

    def by_stage(self, config: TrainConfig) -> dict[int, float]:
        model, stages = self.footprint(config), STAGES[1:] if config.offload_optimizer else STAGES
        stages = stages[:-1] if config.quantize else stages
        return {stage: self.needs(config.replace(zero_stage=stage), model) for stage in stages}

    def fits(self, config: TrainConfig, model: Footprint) -> bool:
        return self.needs(config, model) <= HEADROOM * self.memory_gib

    def quickest(self, config: TrainConfig, model: Footprint) -> dict[str, Any] | None:
        """The lowest stage that fits, with its largest micro-batch. What `config` states stays."""
        divides = self.ranks > 1 or config.offload_optimizer
        stated, share = stated_stage(config), config.batch_size // self.ranks
        stages = (STAGES[1:] if divides else STAGES[:1]) if stated is None else (stated,)
        stages = stages[:2] if config.quantize else stages  # ZeRO-3 cannot divide 4-bit weights.
        # Larger ones are no quicker on a CPU, and only OFA's estimate has been checked.
        grows = self.device == "cuda" and model.checked
        largest = config.micro_batch_size or (share if grows else config.micro_size(self.ranks))
        sizes = [size for size in range(largest, 0, -1) if share % size == 0]
        sizes = sizes[:1] if config.micro_batch_size else sizes
        for least, stage, size in itertools.product((min(_BUSY_FROM, largest), 1), stages, sizes):
            changes = {"zero_stage": stage, "micro_batch_size": size}
            if size >= least and self.fits(config.replace(**changes), model):
                return changes
        return None

    def choose(self, config: TrainConfig) -> tuple[dict[str, Any], float] | None:
        """Changes with which a run fits, and the GiB that it then needs. Those that save memory
        are added one by one, from the one that costs the least speed.
        """
        savers: dict[str, Any] = {"activation_checkpointing": True}
        savers |= {"offload_optimizer": True} if self.device == "cuda" else {}
        savers |= {"eval_every": 0}
        for count in range(len(savers) + 1):
            changes = dict(itertools.islice(savers.items(), count))
            if "offload_optimizer" in changes and stated_stage(config) == 0:
                del changes["offload_optimizer"]
            model = self.footprint(saving := config.replace(**changes))
            if found := self.quickest(saving, model):
                return found | changes, self.needs(saving.replace(**found), model)
        return None


def as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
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
    folder = RunFolder(config.run_folder)
    used = folder.choices() if (folder.path / "run.json").exists() else {}
    settled = {name: used[name] for name in ("precision", "zero_stage", "micro_batch_size") if used}
    config = config.replace(precision=choose_precision(config.precision, ranks.device))
    config = config.replace(**settled)
    plan = f"ofax plan --model {config.model} --ranks {ranks.count} --memory-gb {memory / GIB:.0f}"
    try:  # The estimate was too low, so aim below it. A checkpoint ties the run to its stage.
        planner = Planner(ranks.count, memory / GIB, ranks.device.type)
        needed = planner.needs(config, planner.footprint(config))
        stage = config.zero_stage if folder.has_progress() else None
        chosen = replace(planner, memory_gib=min(planner.memory_gib, needed)).choose(
            config.replace(micro_batch_size=None, zero_stage=stage)
        )
    except OfaxError:
        chosen = None
    if chosen is None:
        return f"{LAST_RESORTS} Compare them with: {plan}"
    changes, needed = chosen
    return f"Add these flags, to need {needed:.1f} GiB: {as_flags(changes)}\nFor others: {plan}"
