"""What the engine needs from an objective."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from ofax.models.base import Backbone, Batch
from trainer.config import TrainConfig
from trainer.meter import Tallies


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

    def tally(self, batches: Sequence[Batch], losses: Sequence[float]) -> Tallies:
        """What a step logs beside its loss. `losses` are all of `forward`'s, in order."""
        tallies: Tallies = defaultdict(list)
        remaining = iter(losses)
        for batch in batches:
            for task, length in zip(batch.tasks, batch.lengths, strict=True):
                tallies["task_loss", task] += itertools.islice(remaining, length)
        return tallies
