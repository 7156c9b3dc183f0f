"""The settings of training on rewards."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat

from ofax.common.config import ElsewhereCalled, Takes, flag_of
from ofax.errors import OfaxError
from ofax.measures import OwnMeasure, label_of, own_measure
from ofax.models.options import REMOTE
from trainer.objectives.base import Objective, ObjectiveSettings

if TYPE_CHECKING:
    from ofax.models.base import Backbone
    from trainer.settings.config import TrainConfig

BUILT_IN = ("accuracy", "cider", "bertscore", "pointing", "judge")

_ONE_POLICY = {"dropout": 0.0, "drop_path": 0.0, "batch_norm": "frozen"}
"""The model that is scored must be the very one that drew the outputs."""


def _one_or_several(value: Any) -> Any:
    if isinstance(value, str):
        return [value] if ".py:" in value else value.split()  # A path may hold spaces.
    return value


class RewardSettings(ObjectiveSettings):
    """Training on rewards."""

    defaults = _ONE_POLICY | {"label_smoothing": 0.0, "answer_weight": 1.0}
    generates = True
    also_reads = frozenset({"max_new_tokens", "bertscore_model"})

    reward: Annotated[
        tuple[str, ...],
        BeforeValidator(_one_or_several),
        ElsewhereCalled("reward_funcs"),
        Takes("Measures"),
    ] = ()
    """Train on rewards, each as NAME or NAME=WEIGHT: accuracy, cider, bertscore, pointing, judge,
    or a function of your own as FILE.py:FUNCTION or package.module:FUNCTION."""

    samples: Annotated[int, Field(ge=2, le=64), ElsewhereCalled("num_generations")] = 8
    """Outputs drawn for each prompt."""

    likelihood_weight: NonNegativeFloat = 0.1
    """The weight of the loss on the target reply, which holds the model near its start."""

    judge: str | None = None
    """The model behind the reward judge, which rates each explanation by its picture. It may be
    openai:NAME."""

    def build(self, model: Backbone, config: TrainConfig) -> Objective:
        from trainer.objectives.reward.self_critical import SelfCritical

        return SelfCritical(model, config, self)

    def weights(self) -> dict[str, float]:
        return dict(map(split_weight, self.reward))

    def models(self) -> list[str]:
        is_local = self.judge and not self.judge.startswith(REMOTE)
        return [str(self.judge)] if is_local and "judge" in self.weights() else []

    def function_names(self) -> list[str]:
        return [name for name in self.weights() if name not in BUILT_IN]

    def check(self, config: TrainConfig) -> None:
        if ("judge" in self.weights()) != bool(self.judge):
            raise OfaxError(
                "The reward judge and --judge MODEL go together. Give both, or neither."
            )
        if not self.reward:
            raise OfaxError("--samples and --likelihood-weight need a --reward, such as accuracy.")
        if len(set(map(label_of, self.weights()))) < len(self.reward):
            raise OfaxError("Two rewards have the same name. Give each once, or rename a function.")
        for name in self.function_names():
            if name not in config.functions:
                raise _unknown_reward(name)
        for name, value in _ONE_POLICY.items():
            if getattr(config, name) != value:
                raise OfaxError(
                    f"With --reward, {flag_of(name)} must be {value}, or the gradient "
                    "would be for another model than the one that drew the outputs. Leave it out."
                )

    @classmethod
    def take_functions(cls, flags: dict[str, Any]) -> dict[str, OwnMeasure]:
        if flags.get("reward") is None:
            return {}
        flags["reward"], functions = _from_caller(flags["reward"])
        return functions


def _unknown_reward(name: str) -> OfaxError:
    if ":" in name:
        return OfaxError(
            f"The reward {name} is code, which ofax takes only from your own command or call, and "
            "never from a file of settings. Give --reward again."
        )
    return OfaxError(
        f"There is no reward {name!r}. Choose from {', '.join(BUILT_IN)}, or give FILE.py:FUNCTION."
    )


def split_weight(entry: str) -> tuple[str, float]:
    """Of NAME or NAME=WEIGHT."""
    name, equals, text = entry.rpartition("=")
    if not equals or ".py:" in text:
        return entry.strip(), 1.0
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise OfaxError(f"The weight in --reward {entry} is no number. Write it as cider=0.5.")
    return name.strip(), weight


def _from_caller(given: Any) -> tuple[list[str], dict[str, OwnMeasure]]:
    """The entries of `--reward`, and the code behind those that are not built in.

    From Python, `given` may also hold functions, or map names and functions to their weights.
    """
    given = _one_or_several(given)
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple):
        pairs = [(reward, None) for reward in given]
    else:
        pairs = [(given, None)]
    entries = []
    own: dict[str, OwnMeasure] = {}
    for reward, weight in pairs:
        measure = own_measure(reward if callable(reward) else split_weight(str(reward))[0], own)
        if measure:
            own[measure.name] = measure
        entry = measure.name if measure and callable(reward) else str(reward)
        entries.append(entry if weight is None else f"{entry}={weight}")
    return entries, own
