"""The paper's objective: each target token's cross-entropy, with label smoothing.

To cross-entropy a box that is just off is as wrong as one across the picture. So a coordinate's
tokens also get the ranked probability score (Epstein, 1969), which grows with the distance.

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


DISTANCE_WEIGHT = 12.5
"""What a miss by a whole side counts, in tokens of the answer. Twice as much drowns the answer."""


def token_losses(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    from torch.nn.functional import cross_entropy

    return cross_entropy(logits.float(), targets, label_smoothing=smoothing, reduction="none")


def summed_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return token_losses(logits, targets, smoothing).sum()


def ranked_probability(logits: Tensor, targets: Tensor, ranked: Tensor) -> Tensor:
    """[N]. For a model that is sure, the number of places in `ranked` by which it is off."""
    said = logits[:, ranked].float().softmax(1).cumsum(1)
    true = (targets[:, None] == ranked).cumsum(1)
    return (said - true).square().sum(1)


class Likelihood(Objective):
    def losses(self, batch: Batch) -> Tensor:
        """Weights and distances go into the gradients alone, so every run's loss is comparable."""
        logits = self.model(batch)
        losses = token_losses(logits, batch.targets, self.config.label_smoothing)
        if batch.weights is not None:
            value = losses.detach()
            losses = value * (batch.weights > 0) + (losses - value) * batch.weights
        if batch.strides is not None:
            ranked = batch.targets.new_tensor(self.model.processor.coordinate_tokens)
            distances = batch.strides * ranked_probability(logits, batch.targets, ranked)
            weight = DISTANCE_WEIGHT * self.config.answer_weight
            losses = losses + weight * (distances - distances.detach())
        return losses

    def count(self, batch: Batch) -> int:
        return len(batch.targets) if batch.weights is None else int(batch.weights.count_nonzero())


class LikelihoodSettings(ObjectiveSettings):
    """Training by likelihood."""

    def build(self, model: Backbone, config: TrainConfig) -> Objective:
        return Likelihood(model, config)
