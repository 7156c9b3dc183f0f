"""What a step optimises."""

from trainer.objectives.base import Objective
from trainer.objectives.likelihood import Likelihood

__all__ = ["OBJECTIVES", "Objective"]

OBJECTIVES: dict[str, type[Objective]] = {"likelihood": Likelihood}
"""By the name that --objective takes."""
