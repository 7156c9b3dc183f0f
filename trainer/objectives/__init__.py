"""What a step optimises. A new objective is one file here, and one line in `OBJECTIVES`."""

from collections.abc import Mapping
from typing import Any

from ofax.common.config import flag_of
from ofax.errors import OfaxError
from trainer.objectives.base import Objective, ObjectiveSettings
from trainer.objectives.likelihood import LikelihoodSettings
from trainer.objectives.reward.settings import RewardSettings

__all__ = ["OBJECTIVES", "Objective", "ObjectiveSettings", "choose_objective"]

OBJECTIVES: dict[str, type[ObjectiveSettings]] = {
    "likelihood": LikelihoodSettings,
    "reward": RewardSettings,
}
"""By the name that --objective takes. Their settings become flags and keywords."""


def choose_objective(given: Mapping[str, Any]) -> tuple[ObjectiveSettings, dict[str, Any]]:
    """The objective that some settings ask for, and the settings that are not an objective's."""
    owners = {field: name for name, kind in OBJECTIVES.items() for field in kind.fields()}
    own = {field: given[field] for field in owners if given.get(field) not in (None, [], ())}
    name = given.get("objective") or next(map(owners.get, own), "likelihood")
    if name not in OBJECTIVES:
        raise OfaxError(f"There is no such --objective. Choose from {', '.join(OBJECTIVES)}.")
    if foreign := sorted(own.keys() - OBJECTIVES[name].fields().keys()):
        raise OfaxError(
            f"--objective {name} takes no {flag_of(foreign[0])}. Leave one of them out."
        )
    shared = {field: value for field, value in given.items() if field not in owners}
    return OBJECTIVES[name].parse(own, "the settings"), shared | {"objective": name}
