"""What the engine needs from an objective."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor, nn

from datasets_wds.dataset import ShardDataset
from datasets_wds.loader import Step
from ofax.errors import OfaxError
from ofax.models.base import Backbone, Batch
from trainer.config import TrainConfig
from trainer.distributed.ranks import Ranks
from trainer.meter import Tallies

WholeModel = Callable[[], AbstractContextManager[Backbone]]
"""Lends the model as a plain module, which may generate under any ZeRO stage."""


class StepRefused(OfaxError):
    """Raised on every rank at once, before a step has changed anything."""


class Objective(nn.Module, ABC):
    """The module that DeepSpeed runs. It must set autocast itself: the engine turns any other off.

    A step's loss is the sum of all its losses, on all ranks, over the sum of their counts. So no
    example's weight depends on which others shared its micro-batch.
    """

    def __init__(self, model: Backbone, config: TrainConfig) -> None:
        super().__init__()
        self.model, self.settings = model, config

    def start(self, train: Mapping[str, ShardDataset], ranks: Ranks) -> None:
        """Every rank calls it once, before the first step."""

    def prepare(self, step: Step, ranks: Ranks, whole_model: WholeModel) -> Sequence[Batch]:
        """The batches that `forward` gets in this step."""
        return step.batches

    def largest(self, batch: Batch) -> Batch:
        """The batch that needs the most memory, of all that `prepare` could make of this one."""
        return batch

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
            for prompt, length in zip(batch.prompts, batch.lengths, strict=True):
                tallies["task_loss", prompt.example.task] += itertools.islice(remaining, length)
        return tallies

    def notes(self) -> dict[str, Any]:
        """What the first rank adds to a line of the log, other than means."""
        return {}
