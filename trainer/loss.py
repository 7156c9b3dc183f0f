"""Next-token loss that adds up across micro-batches and ranks.

    logits   [N, V]  any float type; upcast here
    targets  [N]     real tokens only

This is a sum. The engine divides it by the token count of the whole optimizer step, so that no
token's weight depends on which others shared its micro-batch.
"""

import math

from torch import Tensor
from torch.nn import functional


def summed_loss(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    return functional.cross_entropy(
        logits.float(), targets, label_smoothing=smoothing, reduction="sum"
    )


def finite(value: float) -> float | None:
    """A value as the logs hold it: JSON has no NaN."""
    return value if math.isfinite(value) else None
