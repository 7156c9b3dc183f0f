"""The settings that are left to the hardware: precision, ZeRO stage, micro-batch and compiling.

A run settles them at its start and records them. A resume keeps them wherever it can.
"""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ofax.common.console import log
from ofax.common.hardware import choose_precision, free_memory, is_gpu
from ofax.models.base import Backbone
from ofax.models.ofa.model import Ofa
from trainer.distributed.ranks import Ranks
from trainer.hardware.trial import Trial
from trainer.hardware.zero import GIB
from trainer.settings.config import TrainConfig
from trainer.settings.ds_config import stated_stage

LONG_RUN = 100_000
"""Examples for each rank, from which compiling should win back the minutes that it takes."""
SPARE_SHARE = 0.1
"""The memory that a chosen micro-batch leaves free, for fragmentation and NCCL's buffers."""
_BUSY_FROM = 4
"""To keep a micro-batch of at least this, a higher stage's communication is worth its cost."""


def settle(config: TrainConfig, ranks: Ranks, earlier: Mapping[str, Any]) -> TrainConfig:
    """`config` with its precision stated, and with what a resume keeps. All ranks get the same."""
    precision = earlier.get("precision", "auto") if config.precision == "auto" else config.precision
    precisions = set(ranks.gather(choose_precision(precision, ranks.device)))
    config = config.replace(precision=precisions.pop() if len(precisions) == 1 else "fp32")
    if stated_stage(config) is None:
        config = config.replace(zero_stage=earlier.get("zero_stage"))
    kept = earlier.get("micro_batch_size")
    if kept and not config.micro_batch_size and config.batch_size // ranks.count % kept == 0:
        config = config.replace(micro_batch_size=kept)
    return config


def possible_stages(config: TrainConfig, ranks: int) -> list[int]:
    """From the quickest."""
    stated = stated_stage(config)
    if stated is not None:
        return [stated]
    if ranks == 1 and not config.offload_optimizer:
        return [0]
    return [1, 2] if config.quantize else [1, 2, 3]  # ZeRO-3 cannot divide 4-bit weights.


def quickest(
    config: TrainConfig, ranks: int, largest: int, fits: Callable[[TrainConfig], bool]
) -> TrainConfig | None:
    """The lowest stage that fits, with its largest micro-batch up to `largest`."""
    share = config.batch_size // ranks
    sizes = [size for size in range(1, largest + 1) if share % size == 0]
    busy = min(size for size in sizes if size >= min(_BUSY_FROM, sizes[-1]))
    fallback = None
    for stage in possible_stages(config, ranks):
        growing = (config.replace(zero_stage=stage, micro_batch_size=size) for size in sizes)
        fitting = list(itertools.takewhile(fits, growing))
        if fitting and fitting[-1].micro_size(ranks) >= busy:
            return fitting[-1]
        if fitting and fallback is None:
            fallback = fitting[-1]
    return fallback


def fit_to_device(config: TrainConfig, trial: Trial, ranks: Ranks) -> TrainConfig:
    """`config` with a stage and a micro-batch that the trial has found to fit. Every rank calls it.

    A size that the user stated, or that a resumed run had, stays if it fits at all.
    """
    wanted = config.micro_batch_size
    if wanted:
        for stage in possible_stages(config, ranks.count):
            if trial.fits(config.replace(zero_stage=stage), spare_share=0):
                return config.replace(zero_stage=stage)
    share = config.batch_size // ranks.count
    chosen = quickest(
        config, ranks.count, wanted or share, lambda each: trial.fits(each, SPARE_SHARE)
    )
    if chosen is None:
        free = min(ranks.gather(free_memory(ranks.device))) / GIB
        log.warning(
            f"This run's largest rows may not fit the {free:.1f} GiB that are free on each GPU, "
            "even one at a time. `ofax plan` shows settings that need less."
        )
        last = possible_stages(config, ranks.count)[-1]
        return config.replace(zero_stage=last, micro_batch_size=wanted or 1)
    size = chosen.micro_size(ranks.count)
    if wanted:
        log.warning(f"Micro-batches of {wanted} do not fit with the largest rows. Taking {size}.")
    elif size < share:
        log.info(f"With the largest rows, micro-batches of {size} are the most that fit.")
    return chosen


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
    if not is_gpu(device) or not isinstance(model, Ofa) or stated_stage(config) == 3:
        return False
    return bool(earlier.get("compiled")) if earlier else examples >= LONG_RUN
