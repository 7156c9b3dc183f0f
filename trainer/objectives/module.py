"""An objective as the module that DeepSpeed runs."""

from torch import Tensor, nn

from ofax.common.hardware import autocast
from ofax.models.batch import Batch
from trainer.objectives.base import Objective


class LossModule(nn.Module):
    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective
        self.model = objective.model

    def forward(self, batch: Batch) -> Tensor:
        """It sets autocast itself, because the engine turns any outer one off."""
        with autocast(self.objective.config.precision, batch.targets.device):
            return self.objective.losses(batch)
