"""The settings that are left to the hardware: precision, ZeRO stage, micro-batch and compiling.

A run settles them at its start and records them. A resume keeps them wherever it can.
"""

from collections.abc import Mapping
from typing import Any

import torch

from ofax.common.console import log
from ofax.common.hardware import choose_precision, free_memory
from ofax.models.base import Backbone
from ofax.models.footprint import Footprint, footprint_of
from ofax.models.ofa.model import Ofa
from ofax.models.vlm.model import PretrainedVlm
from trainer.config import TrainConfig
from trainer.distributed.ranks import Ranks
from trainer.ds_config import stated_stage
from trainer.plan import GIB, Planner

LONG_RUN = 100_000
"""Examples for each rank, from which compiling should win back the minutes that it takes."""


def settle(
    config: TrainConfig, model: Backbone, ranks: Ranks, earlier: Mapping[str, Any]
) -> TrainConfig:
    """`config` with its precision, stage and micro-batch stated. All ranks get the same."""
    precision = earlier.get("precision", "auto") if config.precision == "auto" else config.precision
    precisions = set(ranks.gather(choose_precision(precision, ranks.device)))
    config = config.replace(precision=precisions.pop() if len(precisions) == 1 else "fp32")
    if stated_stage(config) is None:
        config = config.replace(zero_stage=earlier.get("zero_stage"))
    kept = earlier.get("micro_batch_size")
    if config.micro_batch_size or not kept or config.batch_size // ranks.count % kept:
        kept = None
    if ranks.device.type != "cuda" or not isinstance(model, Ofa | PretrainedVlm):
        return config.replace(micro_batch_size=kept) if kept else config
    memory = min(ranks.gather(free_memory(ranks.device))) / GIB
    planner = Planner(ranks.count, memory, "cuda")
    needs = footprint_of(model, config, half=config.precision != "fp32", replies=config.replies)
    return fit_to_memory(config, planner, needs, kept)


def fit_to_memory(
    config: TrainConfig, planner: Planner, model: Footprint, kept: int | None
) -> TrainConfig:
    """`kept` is the micro-batch of a run that resumes."""
    if kept and planner.fits(unchanged := config.replace(micro_batch_size=kept), model):
        return unchanged
    if chosen := planner.quickest(config, model):
        changed = config.replace(**chosen)
        if kept:
            log.warning(
                f"Micro-batches of {kept} do not fit here. Taking {changed.micro_batch_size}."
            )
        return changed
    log.warning(
        f"This run may not fit the {planner.memory_gib:.0f} GiB that are free on each GPU. "
        "`ofax plan` shows settings that do."
    )
    return config.replace(micro_batch_size=config.micro_batch_size or 1)


def tries_compiling(
    config: TrainConfig,
    model: Backbone,
    device: torch.device,
    examples: int,
    earlier: Mapping[str, Any],
) -> bool:
    """`examples` are those that each rank has yet to train on."""
    if config.compile is not None:
        return config.compile
    # ZeRO-3 swaps the storage of weights under a graph, which the check does not exercise.
    if device.type != "cuda" or not isinstance(model, Ofa) or stated_stage(config) == 3:
        return False
    return bool(earlier.get("compiled")) if earlier else examples >= LONG_RUN
