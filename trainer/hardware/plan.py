"""How much memory each rank needs under each ZeRO stage, and the quickest settings that fit."""

import itertools
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ofax.common.config import flag_of
from ofax.common.files import is_run
from ofax.common.hardware import choose_precision, is_gpu, is_out_of_memory, total_memory
from ofax.errors import OfaxError, first_line
from trainer.distributed.ranks import Ranks
from trainer.hardware.choices import SPARE_SHARE, possible_stages, quickest
from trainer.hardware.footprint import Footprint, footprint
from trainer.hardware.zero import GIB, rank_memory
from trainer.run.folder import RunFolder
from trainer.settings.config import TrainConfig
from trainer.settings.ds_config import stated_stage
from trainer.settings.stored import keeping_defaults

HEADROOM = 1 - SPARE_SHARE
"""A plan fits if it needs at most this share of the memory."""

LIBRARY_BYTES = 1.15 * GIB
CONTEXT_BYTES = 1.0 * GIB
"""The libraries in a process on a CPU, and CUDA's context and workspaces on a GPU."""
LAST_RESORTS = (
    "Use more ranks or a smaller model. OFA also takes a lower --resolution, and a transformers "
    "model --lora, --quantize 4bit or --max-pixels."
)


class Choice(NamedTuple):
    changes: dict[str, Any]
    """The settings with which a run fits."""
    gib: float
    """What a rank then needs."""


@dataclass
class Planner:
    """For configs that differ only in how they divide or save memory."""

    ranks: int
    memory_gib: float
    on_gpu: bool
    _footprints: dict[tuple[bool, bool], Footprint] = field(default_factory=dict)

    def footprint(self, config: TrainConfig) -> Footprint:
        """Counting takes seconds, and only checkpointing and ZeRO-3 change the result."""
        kind = config.activation_checkpointing, stated_stage(config) == 3
        if kind not in self._footprints:
            self._footprints[kind] = footprint(config, on_gpu=self.on_gpu)
        return self._footprints[kind]

    def needs(self, config: TrainConfig) -> float:
        """The peak GiB of one rank, over training, the optimizer's step and validation."""
        model = self.footprint(config)
        held = rank_memory(config, model.weights, self.ranks, on_gpu=self.on_gpu)
        activations = model.pass_bytes + config.micro_size(self.ranks) * model.example_bytes
        generating = held.generating + model.generation_bytes if config.eval_every else 0
        peak = max(held.passing + activations, held.stepping, held.generating, generating)
        fixed = CONTEXT_BYTES if self.on_gpu else LIBRARY_BYTES + model.staged_bytes
        return (fixed + peak) / GIB

    def by_stage(self, config: TrainConfig) -> dict[int, float]:
        lowest = 1 if config.offload_optimizer else 0
        stages = range(lowest, 3 if config.quantize else 4)
        return {stage: self.needs(config.replace(zero_stage=stage)) for stage in stages}

    def fits(self, config: TrainConfig) -> bool:
        return self.needs(config) <= HEADROOM * self.memory_gib

    def quickest(self, config: TrainConfig) -> TrainConfig | None:
        """The lowest stage that fits, with its largest micro-batch. What `config` states stays."""
        if config.micro_batch_size:
            staged = (config.replace(zero_stage=s) for s in possible_stages(config, self.ranks))
            return next(filter(self.fits, staged), None)
        share = config.batch_size // self.ranks
        largest = share if self.on_gpu else config.micro_size(self.ranks)  # A CPU gains nothing.
        return quickest(config, self.ranks, largest, self.fits)

    def choose(self, config: TrainConfig) -> Choice | None:
        """Adds the settings that save memory one by one, from the one that costs least speed."""
        config.micro_size(self.ranks)  # Refuses a step that the ranks cannot share.
        savers: dict[str, Any] = {"activation_checkpointing": True}
        if self.on_gpu and stated_stage(config) != 0:
            savers["offload_optimizer"] = True
        savers["eval_every"] = 0
        for count in range(len(savers) + 1):
            changes = dict(itertools.islice(savers.items(), count))
            if found := self.quickest(config.replace(**changes)):
                division = found.model_dump(include={"zero_stage", "micro_batch_size"})
                return Choice(division | changes, self.needs(found))
        return None


def as_flags(settings: Mapping[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag_of(name if value else f"no_{name}"))
        else:
            words += [flag_of(name), *map(str, value if isinstance(value, list) else [value])]
    return shlex.join(words)


class OutOfMemory(OfaxError):
    """Says which settings would need less."""


@contextmanager
def advice_on_memory_errors(config: TrainConfig, ranks: Ranks) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        reason = first_line(error)
        raise OutOfMemory(
            f"Rank {ranks.rank} ran out of memory. {reason}\n{_advice(config, ranks)}"
        ) from None


def _advice(config: TrainConfig, ranks: Ranks) -> str:
    on_gpu = is_gpu(ranks.device)
    memory = total_memory(ranks.device) / (1 if on_gpu else ranks.on_this_machine)
    folder = RunFolder(config.run_folder)
    used = folder.choices() if is_run(folder.path) else {}
    settled = {name: used[name] for name in ("precision", "zero_stage", "micro_batch_size") if used}
    config = config.replace(precision=choose_precision(config.precision, ranks.device))
    if is_run(folder.path):
        config = keeping_defaults(config, folder.settings(), folder.chosen())
    config = config.replace(**settled)
    plan = f"ofax plan --model {config.model} --ranks {ranks.count} --memory-gb {memory / GIB:.0f}"
    try:  # The estimate was too low, so aim below it. A checkpoint ties the run to its stage.
        planner = Planner(ranks.count, memory / GIB, on_gpu)
        planner.memory_gib = min(planner.memory_gib, planner.needs(config))
        stage = config.zero_stage if folder.has_progress() else None
        chosen = planner.choose(config.replace(micro_batch_size=None, zero_stage=stage))
    except OfaxError:
        chosen = None
    if chosen is None:
        return f"{LAST_RESORTS} Compare them with: {plan}"
    changes, needed = chosen
    return f"Add these flags, to need {needed:.1f} GiB: {as_flags(changes)}\nFor others: {plan}"
