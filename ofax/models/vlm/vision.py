"""Gives a transformers model its pictures: as pixels, or as what it made of them before."""

import inspect
from typing import Any

import torch
from torch import Tensor

from ofax.models.base import Batch
from ofax.models.features import FeatureCache, Features
from ofax.models.vlm.cpu import fused_activations
from ofax.models.vlm.processor import ChatProcessor, Extras, join_pictures
from ofax.models.vlm.weights import tower_of

CAPACITY = 2 << 30
"""Of the host's memory: about 29,000 pictures for SmolVLM-256M in bf16."""


def takes_features(network: Any) -> bool:
    """Whether transformers can run its image encoder apart, and with the usual result."""
    unusual = network.config.model_type.startswith("granite")  # Its features have another layout.
    has_tokens = getattr(network.config, "image_token_id", None) is not None
    return (
        "mm_encoder_outputs" in inspect.signature(network.forward).parameters
        and has_tokens
        and not unusual
    )


def pixel_inputs(
    processor: ChatProcessor, pictures: list[Extras], device: torch.device
) -> dict[str, Tensor]:
    own = [{**(p.pixels or processor.pixels(p.data)), **p.layout} for p in pictures]
    return {name: tensor.to(device) for name, tensor in join_pictures(own).items()}


class RememberedPictures:
    """Valid only while the image encoder and its connector stay as they are.

    A picture's features are pieces, such as tiles, of [layers, tokens, width]. The first layer
    stands for its tokens, and Qwen3-VL adds the others further in.
    """

    def __init__(self) -> None:
        self._cache = FeatureCache(CAPACITY, "cpu")
        self._result: Any = None
        self._stacked = False

    def inputs(self, network: Any, processor: ChatProcessor, batch: Batch) -> dict[str, Any]:
        pictures = batch.inputs["pictures"]

        def compute(rows: list[int]) -> list[Features]:
            pixels = pixel_inputs(processor, [pictures[row] for row in rows], batch.targets.device)
            token = network.config.image_token_id
            return self._encode(
                network, pixels, [batch.inputs["prompt_ids"][r].count(token) for r in rows]
            )

        found = self._cache.lookup([picture.key for picture in pictures], compute)
        pieces = (piece.to(batch.targets.device) for features in found for piece in features)
        first, *deeper = zip(*pieces, strict=True)
        fields = {"pooler_output": torch.stack(first) if self._stacked else list(first)}
        result = self._result(**fields, **({"deepstack_features": deeper} if deeper else {}))
        return {"mm_encoder_outputs": {"image": result}}

    @torch.no_grad()
    def _encode(self, network: Any, pixels: dict[str, Tensor], counts: list[int]) -> list[Features]:
        encode = network.base_model.get_image_features
        taken = {k: v for k, v in pixels.items() if k in inspect.signature(encode).parameters}
        with fused_activations(tower_of(network), next(iter(taken.values())).device):
            result = encode(**taken, return_dict=True)
        self._result, self._stacked = type(result), isinstance(result.pooler_output, Tensor)
        layers = [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]
        pieces, pictures = map(torch.stack, zip(*layers, strict=True)), []
        for count in counts:
            own: list[Tensor] = []
            while sum(piece.shape[1] for piece in own) < count:
                own.append(next(pieces))
            pictures.append(tuple(own))
        return pictures
