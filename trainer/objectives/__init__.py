"""What a step optimises."""

from trainer.objectives.base import Objective
from trainer.objectives.likelihood import Likelihood
from trainer.objectives.self_critical import SelfCritical

__all__ = ["OBJECTIVES", "Objective"]

OBJECTIVES: dict[str, type[Objective]] = {"likelihood": Likelihood, "reward": SelfCritical}
"""By the name that --objective takes."""
