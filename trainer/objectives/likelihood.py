"""The paper's objective: each target token's cross-entropy, with label smoothing.

logits   [N, V]  any float type; upcast here
targets  [N]     every example's target tokens, without padding
"""

from torch import Tensor
from torch.nn import functional

from ofax.common.hardware import autocast
from ofax.models.base import Batch
from trainer.objectives.base import Objective


def token_losses(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return functional.cross_entropy(
        logits.float(), targets, label_smoothing=smoothing, reduction="none"
    )


def summed_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return token_losses(logits, targets, smoothing).sum()


class Likelihood(Objective):
    def forward(self, batch: Batch) -> Tensor:
        with autocast(self.settings.precision, batch.targets.device):
            logits = self.model(batch)
        return token_losses(logits, batch.targets, self.settings.label_smoothing)
