"""What a rank holds apart from activations, under each ZeRO stage. This follows from the numbers
of weights alone.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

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
    lowered_bytes: float
    """Of the whole model as it generates."""
    judge_bytes: float = 0
    """Of a model that rewards are asked of, which each rank holds whole."""

    @classmethod
    def of(cls, model: Backbone, precision: str) -> Self:
        """Of a model whose weights have the types in which a run holds them."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]
        return cls(
            trained=sum(map(count_of, trained)),
            frozen=sum(map(count_of, frozen)),
            frozen_bytes=sum(weight.nbytes for weight in frozen),
            tower_bytes=sum(weight.nbytes for weight in model.tower_parameters()),
            lowered_bytes=lowered_bytes(model, precision),
        )


def without_data(model: Backbone, weight_for: Callable[[Tensor], Tensor]) -> Backbone:
    """A copy, whose weights take no memory."""
    weights: dict[int, Any] = {
        id(p): nn.Parameter(weight_for(p), False) for p in model.parameters()
    }
    return copy.deepcopy(model, {**weights, id(model.processor): model.processor})


def lowered_bytes(model: Backbone, precision: str) -> float:
    if any(hasattr(weight, "quant_state") for weight in model.parameters()):
        return sum(weight.nbytes for weight in model.parameters())
    twin = without_data(model, lambda weight: torch.empty_like(weight, device="meta"))
    twin.hold_for_inference(precision)
    return sum(weight.nbytes for weight in twin.parameters())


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
        gathered = weights.lowered_bytes
    if not (config.eval_every or config.objective_settings.generates):
        return RankMemory(resident + passing, resident + stepping, 0)
    resident += weights.judge_bytes
    if config.explanations:
        resident += _BERTSCORE_BYTES
    return RankMemory(resident + passing, resident + stepping, resident + gathered)
