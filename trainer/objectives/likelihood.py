"""The paper's objective: each target token's cross-entropy, with label smoothing.

logits   [N, V]  any float type; upcast here
targets  [N]     every example's target tokens, without padding
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from trainer.objectives.base import Objective, ObjectiveSettings

if TYPE_CHECKING:
    from torch import Tensor

    from ofax.models.base import Backbone
    from ofax.models.batch import Batch
    from trainer.settings.config import TrainConfig


def token_losses(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    from torch.nn.functional import cross_entropy

    return cross_entropy(logits.float(), targets, label_smoothing=smoothing, reduction="none")


def summed_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return token_losses(logits, targets, smoothing).sum()


class Likelihood(Objective):
    def losses(self, batch: Batch) -> Tensor:
        """Weights scale the gradients alone, so that every run's loss is the same figure."""
        losses = token_losses(self.model(batch), batch.targets, self.config.label_smoothing)
        if batch.weights is None:
            return losses
        value = losses.detach()
        return value * (batch.weights > 0) + (losses - value) * batch.weights

    def count(self, batch: Batch) -> int:
        return len(batch.targets) if batch.weights is None else int(batch.weights.count_nonzero())


class LikelihoodSettings(ObjectiveSettings):
    """Training by likelihood."""

    def build(self, model: Backbone, config: TrainConfig) -> Objective:
        return Likelihood(model, config)
