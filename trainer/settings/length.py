"""Settles what depends on the size of the data: steps, batch size, warm-up and validations.

None of it depends on the ranks, so a run is the same on any hardware.
"""

import math

from ofax.models.loading import names_ofa
from ofax.tasks import COMBINED
from trainer.settings.config import TrainConfig
from trainer.settings.groups import Schedule

_ENOUGH_STEPS = 100
_SMALLEST_BATCH = 4
_WARMUP_SHARE = 30
"""A thirtieth, as the paper's 1,000 steps of 30,000."""
_MOST_VALIDATIONS = 10


def count_steps(schedule: Schedule, rows: int, batch_size: int) -> int:
    if schedule.epochs is None:
        return schedule.max_steps
    return max(math.ceil(round(schedule.epochs * rows / batch_size, 6)), 1)


def settle_length(config: TrainConfig, rows: int) -> TrainConfig:
    """The same run without --epochs, which is how it is stored."""
    small_batch = _batch_for_enough_steps(config, rows)
    fits = config.fit_schedule
    if fits is None:
        open_to_choice = small_batch != config.batch_size or not config.stated("warmup_steps")
        fits = open_to_choice and not _follows_a_recipe(config)
    batch_size = small_batch if fits else config.batch_size
    steps = count_steps(config, rows, batch_size)
    chosen = {"fit_schedule": fits, "batch_size": batch_size}
    if config.epochs:
        epochs_between = math.ceil(config.epochs / _MOST_VALIDATIONS)
        chosen["eval_every"] = min(config.eval_every, epochs_between * math.ceil(rows / batch_size))
        chosen["warmup_steps"] = math.ceil(steps / _WARMUP_SHARE)
    elif fits:
        chosen["warmup_steps"] = min(config.warmup_steps, math.ceil(steps / _WARMUP_SHARE))
    if fits:  # So that a short run still has a curve.
        chosen["log_every"] = min(config.log_every, math.ceil(steps / _ENOUGH_STEPS))
    unstated = {name: value for name, value in chosen.items() if not config.stated(name)}
    if config.epochs:
        config = config.replace(epochs=None, max_steps=steps)
    return config.settle(**unstated)


def _follows_a_recipe(config: TrainConfig) -> bool:
    """The demo's, or the paper's."""
    if not config.stated("data"):
        return True
    return set(config.tasks) <= set(COMBINED) and names_ofa(config.model)


def _batch_for_enough_steps(config: TrainConfig, rows: int) -> int:
    size = config.batch_size
    if config.epochs is None or config.stated("batch_size") or config.stated("micro_batch_size"):
        return size
    while size > _SMALLEST_BATCH and count_steps(config, rows, size) < _ENOUGH_STEPS:
        size //= 2
    return size
