"""Chooses what the user has left open, from the model and the data. docs/training.md has the
evidence for each choice.

Nothing here depends on the ranks or on the hardware, so a run is the same on any.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ofax.tasks import COMBINED
from trainer.settings.config import TrainConfig
from trainer.settings.groups import Schedule
from trainer.settings.survey import Start, Survey


class Recipe(NamedTuple):
    lr: float
    """Up to `width`. A wider model gets less, by the root of the ratio."""
    width: int
    batch_size: int
    """For a small table."""
    short_rows: int
    """What a run sees at least, if validation cannot end it."""
    cap_rows: int
    """What it may see at least, if validation can."""


# fmt: off
ADAPTERS     = Recipe(lr=5e-4, width=576,  batch_size=8,  short_rows=400,   cap_rows=8_000)
ALL_WEIGHTS  = Recipe(lr=5e-5, width=576,  batch_size=8,  short_rows=400,   cap_rows=8_000)
OFA          = Recipe(lr=5e-5, width=1280, batch_size=8,  short_rows=400,   cap_rows=8_000)
RANDOM_START = Recipe(lr=1e-3, width=96,   batch_size=16, short_rows=3_200, cap_rows=16_000)
# fmt: on

LORA_RANK = 16
ANSWER_WEIGHT = 8
FEWEST_VAL_ROWS = 20
MOVED_COPIES = 3
_FEW_PICTURES = 1000
_ROWS_FOR_EACH_OF_A_BATCH = 1000
_LARGEST_BATCH = 128
_MOST_TOGETHER = 8
_FEWEST_PICTURES = 4
"""In a step."""
_SHORT_PASSES, _CAP_PASSES = 3, 10
_MOST_VALIDATIONS, _MOST_EPOCH_VALIDATIONS = 40, 10
_TRAINING_PER_VAL_ROW = 4
_ENOUGH_STEPS, _SMALLEST_BATCH = 100, 4
_WARMUP_SHARE, _DECAY_SHARE = 30, 5
"""The first is the paper's: 1,000 steps of 30,000."""

Choices = dict[str, Callable[[], Any]]


def choose(config: TrainConfig, survey: Survey) -> TrainConfig:
    """The run as it is stored: with every choice made, and its --epochs turned into steps."""
    config = choose_for_model(config, lambda: survey.start)
    if config.fit_schedule:
        config = _settled(config, _from_data(config, survey))
        config = _settled(config, {"rows_per_picture": lambda: _rows_together(config, survey)})
    if config.epochs:
        return _of_given_length(config, survey.rows)
    if not config.fit_schedule:
        return config
    if config.stated("max_steps") and not (config.stop_when_learnt or config.patience):
        return _of_given_length(config, survey.rows)
    return _of_open_length(config, survey)


def choose_for_model(config: TrainConfig, start: Callable[[], Start]) -> TrainConfig:
    """The choices that need no data, which is all that a plan has."""
    if config.fit_schedule is None:
        is_papers = set(config.tasks) <= set(COMBINED) and start().is_ofa
        config = config.settle(fit_schedule=config.stated("data") and not is_papers)
    needs_adapters = config.quantize or config.lora_alpha or config.lora_targets
    if config.is_open("lora") and (config.fit_schedule or needs_adapters):
        wants_more = config.stated("lr") or (_trains_whole_layers(config) and not needs_adapters)
        adapts = config.fit_schedule and not (wants_more or start().is_ofa)
        config = config.settle(lora=LORA_RANK if adapts else 0)
    return config


def _trains_whole_layers(config: TrainConfig) -> bool:
    return bool(config.train_vision or config.train_embeddings)


def _settled(config: TrainConfig, choices: Choices) -> TrainConfig:
    return config.settle(**{name: make() for name, make in choices.items() if config.is_open(name)})


def _recipe(config: TrainConfig, start: Start) -> Recipe:
    if not start.is_ofa:
        return ADAPTERS if config.lora and not _trains_whole_layers(config) else ALL_WEIGHTS
    return OFA if start.pretrained else RANDOM_START


def _from_data(config: TrainConfig, survey: Survey) -> Choices:
    def without_dropout(name: str) -> Callable[[], float | None]:
        return lambda: getattr(config, name) if survey.start.pretrained else 0.0

    return {
        "lora_start": lambda: "data",
        "lr": lambda: _lr(config, survey.start),
        "batch_size": lambda: _batch_size(config, survey),
        "label_smoothing": lambda: 0.0,
        "answer_weight": lambda: ANSWER_WEIGHT,
        "moved_copies": lambda: _moved_copies(config, survey),
        "dropout": without_dropout("dropout"),
        "drop_path": without_dropout("drop_path"),
        "keep_explaining": lambda: True,
        "rank_answers": lambda: survey.can_rank(),
        "keep_best": lambda: survey.val_rows >= FEWEST_VAL_ROWS,
    }


def _lr(config: TrainConfig, start: Start) -> float:
    recipe = _recipe(config, start)
    lr = recipe.lr * min(recipe.width / (start.width or recipe.width), 1) ** 0.5
    if config.objective_settings.generates:  # Rewards only refine a model, and are far noisier.
        lr = min(lr, ALL_WEIGHTS.lr)
    return float(f"{lr:.1g}")


def _batch_size(config: TrainConfig, survey: Survey) -> int:
    size = _recipe(config, survey.start).batch_size
    while 2 * size <= min(survey.rows / _ROWS_FOR_EACH_OF_A_BATCH, _LARGEST_BATCH):
        size *= 2
    while (
        config.epochs
        and size > _SMALLEST_BATCH
        and count_steps(config, survey.rows, size) < _ENOUGH_STEPS
    ):
        size //= 2
    return size


def _moved_copies(config: TrainConfig, survey: Survey) -> int:
    """Random weights need every row to learn the answers from."""
    if config.objective_settings.generates or not survey.start.pretrained:
        return 0
    return MOVED_COPIES if 0 < survey.pictures_to_point_in() < _FEW_PICTURES else 0


def _rows_together(config: TrainConfig, survey: Survey) -> int:
    """A power of two, so that it divides a micro-batch."""
    learns_statistics = config.batch_norm == "train" or not survey.start.pretrained
    if config.objective_settings.generates or learns_statistics:
        return 1  # Replies take most of the time, or BatchNorm learns from each micro-batch.
    most = min(config.batch_size / _FEWEST_PICTURES, survey.rows_to_a_picture(), _MOST_TOGETHER)
    return 2 ** max(int(math.log2(most)), 0)


def count_steps(schedule: Schedule, rows: int, batch_size: int) -> int:
    if schedule.epochs is None:
        return schedule.max_steps
    return max(math.ceil(round(schedule.epochs * rows / batch_size, 6)), 1)


def _of_given_length(config: TrainConfig, rows: int) -> TrainConfig:
    steps = count_steps(config, rows, config.batch_size)
    warmup = math.ceil(steps / _WARMUP_SHARE)
    choices: Choices = {"warmup_steps": lambda: min(warmup, config.warmup_steps)}
    if config.epochs:
        epochs = math.ceil(config.epochs / _MOST_EPOCH_VALIDATIONS)
        between = min(config.eval_every, epochs * math.ceil(rows / config.batch_size))
        choices = {"warmup_steps": lambda: warmup, "eval_every": lambda: between}
    if config.fit_schedule:
        choices["decay_steps"] = lambda: math.ceil(steps / _DECAY_SHARE)
        choices["log_every"] = lambda: min(config.log_every, math.ceil(steps / _ENOUGH_STEPS))
    return _settled(config.replace(epochs=None, max_steps=steps), choices)


def _of_open_length(config: TrainConfig, survey: Survey) -> TrainConfig:
    def steps_for(least_rows: int, passes: int) -> int:
        rows = max(least_rows, passes * survey.rows)
        if config.max_epochs_per_task:
            rows = min(rows, math.floor(config.max_epochs_per_task * survey.rows))
        return max(rows // config.batch_size, 1)

    def length() -> int:
        recipe = _recipe(config, survey.start)
        if config.stop_when_learnt or config.patience:
            return steps_for(recipe.cap_rows, _CAP_PASSES)
        return steps_for(recipe.short_rows, _SHORT_PASSES)

    can_judge = survey.val_rows >= FEWEST_VAL_ROWS and config.eval_every > 0
    config = _settled(config, {"stop_when_learnt": lambda: can_judge and not config.patience})
    config = _settled(config, {"max_steps": length})
    steps = config.max_steps
    worthwhile = math.ceil(_TRAINING_PER_VAL_ROW * survey.val_rows / config.batch_size)
    if config.moved_copies:  # Only every other row teaches an answer.
        worthwhile *= 2
    between = min(max(math.ceil(steps / _MOST_VALIDATIONS), worthwhile), steps, config.eval_every)
    decay = between if config.stop_when_learnt else math.ceil(steps / _DECAY_SHARE)
    return _settled(
        config,
        {
            "eval_every": lambda: between if can_judge else steps,
            "warmup_steps": lambda: min(
                max(steps // 100, 10), math.ceil(steps / _DECAY_SHARE), 1000
            ),
            "decay_steps": lambda: decay or steps,
            "log_every": lambda: min(config.log_every, math.ceil(steps / _ENOUGH_STEPS)),
        },
    )
