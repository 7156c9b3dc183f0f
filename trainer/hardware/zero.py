"""What a rank holds apart from activations, under each ZeRO stage. This follows from the numbers
of weights alone.
"""

from dataclasses import dataclass
from typing import Self

from torch import nn

from ofax.models.base import Backbone
from trainer.settings.config import TrainConfig
from trainer.settings.ds_config import deepspeed_config

GIB = 2**30
_BERTSCORE_BYTES = 0.4 * GIB


@dataclass(frozen=True)
class Weights:
    trained: int
    frozen: int
    frozen_bytes: float
    tower_bytes: float
    """Of a frozen tower, which ZeRO-3 also keeps whole."""

    @classmethod
    def of(cls, model: Backbone) -> Self:
        """Of a model whose weights have the types in which a run holds them."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        return cls(
            trained=sum(map(count_of, trained)),
            frozen=sum(map(count_of, frozen)),
            frozen_bytes=sum(weight.nbytes for weight in frozen),
            tower_bytes=sum(weight.nbytes for weight in model.tower_parameters()),
        )


def count_of(weight: nn.Parameter) -> int:
    state = getattr(weight, "quant_state", None)  # A quantized one is packed.
    return state.shape.numel() if state else weight.numel()


@dataclass(frozen=True)
class RankMemory:
    """Bytes on the device, at each moment of a step."""

    passing: float
    """During the forward and backward passes."""
    stepping: float
    """During the optimizer's step."""
    generating: float
    """During validation or sampling, for which ZeRO-3 gathers the whole model."""


def rank_memory(config: TrainConfig, weights: Weights, ranks: int, *, on_gpu: bool) -> RankMemory:
    zero = deepspeed_config(config, ranks)["zero_optimization"]
    trained = 4.0 * weights.trained
    whole = trained + weights.frozen_bytes
    share = trained / ranks
    bucket = 4 * zero.get("reduce_bucket_size", 5e8)
    if not on_gpu:  # The part of a bucket that is never written takes none of a host's memory.
        bucket = min(bucket, trained)
    # ZeRO keeps a master copy of its share, beside Adam's two moments.
    optimizer = 0 if "offload_optimizer" in zero and on_gpu else 3 * share
    gathered = 0.0
    if zero["stage"] == 0:
        resident = whole + 2 * trained
        passing = trained
        stepping = trained + (min(trained, 2 * GIB) if ranks > 1 else 0)
    elif zero["stage"] == 1:
        resident = whole + optimizer
        passing = trained + 2 * bucket
        stepping = trained + share + 2 * bucket
    elif zero["stage"] == 2:
        resident = whole + optimizer
        passing = stepping = 2 * share + 2 * bucket
    else:
        resident = whole / ranks + weights.tower_bytes + share + optimizer + bucket
        passing = min(4 * zero.get("stage3_max_live_parameters", 1e9), whole)
        stepping = 3 * bucket
        gathered = whole
    if not (config.eval_every or config.objective_settings.generates):
        return RankMemory(resident + passing, resident + stepping, 0)
    if config.explanations:
        resident += _BERTSCORE_BYTES
    return RankMemory(resident + passing, resident + stepping, resident + gathered)
