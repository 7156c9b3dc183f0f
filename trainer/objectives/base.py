"""What the trainer needs from an objective.

`--help` reads the objectives' settings, so this file imports torch only for its annotations.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

from ofax.common.config import Config
from ofax.errors import OfaxError

if TYPE_CHECKING:
    from torch import Tensor

    from datasets_wds.dataset import ShardDataset
    from datasets_wds.loader import Step
    from ofax.measures import OwnMeasure
    from ofax.models.base import Backbone
    from ofax.models.batch import Batch
    from trainer.distributed.ranks import Ranks
    from trainer.settings.config import TrainConfig

Tallies = dict[tuple[str, ...], list[float]]
"""Values to average, under their place in a line of the log, such as ("task_loss", "vcr")."""

WholeModel = Callable[[], AbstractContextManager["Backbone"]]
"""Gives the model as a plain module, which may generate under any ZeRO stage."""


class StepRefused(OfaxError):
    """Raised on every rank at once, before a step has changed anything."""


class ObjectiveSettings(Config):
    """An objective's own settings. The first line of a subclass's docstring titles their help."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Other defaults that it needs for the run's settings."""
    generates: ClassVar[bool] = False
    """Whether it samples from the model in each step. Its loss is then no cross-entropy."""
    also_reads: ClassVar[frozenset[str]] = frozenset()
    """Settings that a resume may usually change, but that decide this objective's result."""

    @abstractmethod
    def build(self, model: Backbone, config: TrainConfig) -> Objective: ...

    def check(self, config: TrainConfig) -> None:
        """Refuses a run whose other settings do not suit it."""

    @classmethod
    def take_functions(cls, flags: dict[str, Any]) -> dict[str, OwnMeasure]:
        """Returns the code that the caller's flags name, and leaves only names in them."""
        return {}

    def models(self) -> list[str]:
        """Any others that it loads on each rank."""
        return []

    def function_names(self) -> list[str]:
        """Those of the user's functions that it calls."""
        return []


class Objective(ABC):
    """A step's loss is the sum of all its losses, on all ranks, over the sum of their counts.

    So no example's weight depends on which others shared its micro-batch.
    """

    def __init__(self, model: Backbone, config: TrainConfig) -> None:
        self.model = model
        self.config = config

    @abstractmethod
    def losses(self, batch: Batch) -> Tensor:
        """[N]: a loss for each of `batch.targets`. It runs under the run's autocast."""

    def start(self, train: Mapping[str, ShardDataset], ranks: Ranks) -> None:  # noqa: B027
        """Every rank calls it once, before the first step."""

    def prepare(self, step: Step, ranks: Ranks, whole_model: WholeModel) -> Sequence[Batch]:
        """The batches that `losses` gets in this step."""
        return step.batches

    def largest(self, batch: Batch) -> Batch:
        """The batch that needs the most memory, of all that `prepare` could make of this one."""
        return batch

    def count(self, batch: Batch) -> int:
        return len(batch.targets)

    def tally(self, batches: Sequence[Batch], losses: Sequence[float]) -> Tallies:
        """What a step logs beside its loss. `losses` are those of all its batches, in order."""
        tallies: Tallies = defaultdict(list)
        remaining = iter(losses)
        for batch in batches:
            weights = itertools.repeat(1) if batch.weights is None else iter(batch.weights.tolist())
            for prompt, length in zip(batch.prompts, batch.lengths, strict=True):
                own = zip(itertools.islice(remaining, length), weights, strict=False)
                tallies["task_loss", prompt.example.task] += (
                    loss for loss, counts in own if counts
                )
        return tallies

    def progress(self, loss: float) -> str:
        """What the progress bar shows of the last step."""
        return f"loss {loss:.3f}"

    def notes(self) -> dict[str, Any]:
        """What the first rank adds to a line of the log, other than means."""
        return {}
