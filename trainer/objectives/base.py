"""What the engine needs from an objective."""

from abc import ABC, abstractmethod

from torch import Tensor, nn

from ofax.models.base import Backbone, Batch
from trainer.config import TrainConfig


class Objective(nn.Module, ABC):
    """The module that DeepSpeed runs. It must set autocast itself: the engine turns any other off.

    A step's loss is the sum of all its losses, on all ranks, over the sum of their counts. So no
    example's weight depends on which others shared its micro-batch.
    """

    def __init__(self, model: Backbone, config: TrainConfig) -> None:
        super().__init__()
        self.model, self.settings = model, config

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """[N]: a loss for each of `batch.targets`."""

    def count(self, batch: Batch) -> int:
        return len(batch.targets)
