"""Compares settings with those that a run or a sweep was stored with, by any release."""

from collections.abc import Collection, Mapping
from typing import Any

from ofax.common.config import Chosen, Formerly, MayChangeOnResume, fact, flag_of, marked
from ofax.common.privacy import without_secrets
from trainer.settings.config import TrainConfig


def may_change() -> set[str]:
    return marked(TrainConfig.fields(), MayChangeOnResume)


def as_it_ran(stored: Mapping[str, Any]) -> dict[str, Any]:
    """With the values that the stored run had for the settings that later releases added."""
    filled = without_secrets(dict(stored))
    for name, field in TrainConfig.fields().items():
        formerly = fact(field, Formerly)
        if formerly and name not in stored:
            filled[name] = formerly.value
        elif stored.get(name) is None and not field.is_required():
            filled[name] = list(field.default) if field.default == () else field.default
    return filled


def left_to_ofax(config: TrainConfig) -> list[str]:
    """The settings that ofax may choose, and that the user has not given."""
    return sorted(name for name in marked(TrainConfig.fields(), Chosen) if not config.stated(name))


def keeping_defaults(
    config: TrainConfig, stored: Mapping[str, Any], chosen: Collection[str] | None = None
) -> TrainConfig:
    """A run keeps what it began with, whatever the defaults are now.

    `chosen` are the settings that its user left to ofax, if the run has recorded that.
    """
    before = as_it_ran(stored)
    kept = [name for name in left_to_ofax(config) if chosen is None or name in chosen]
    kept += [name for name, field in TrainConfig.fields().items() if fact(field, Formerly)]
    if config.epochs and "max_steps" in kept:
        kept.remove("max_steps")
    return config.settle(**{name: before[name] for name in kept if not config.stated(name)})


def differences(config: TrainConfig, stored: Mapping[str, Any]) -> list[str]:
    """What keeps `config` from resuming the stored run."""
    before = as_it_ran(stored)
    free = may_change() - config.objective_settings.also_reads
    if before["precision"] == "auto":  # The user may overrule what the hardware chose.
        free.add("precision")
    if not (before["lora"] or config.lora):  # Both None and 0 train all weights.
        free.add("lora")
    return [
        f"{flag_of(name)} was {before[name]}, and is now {value}"
        for name, value in config.as_json().items()
        if name not in free and before[name] != value
    ]
