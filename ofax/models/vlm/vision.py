"""Gives a transformers model its pictures: as pixels, or as what its frozen tower made of them."""

import copy
import functools
import hashlib
import importlib.metadata
import inspect
import io
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ofax.common.cache import DiskCache
from ofax.models.base import Picture
from ofax.models.features import FeatureCache, Features
from ofax.models.tensors import tensor_bytes
from ofax.models.vlm.cpu import fused_activations
from ofax.models.vlm.processor import ChatProcessor, join_pictures
from ofax.models.vlm.publishing import CONVERSIONS
from ofax.models.vlm.weights import image_parameters, tower_of

FORMAT_VERSION = 1
"""Of a cached entry. It is part of the entry's name, so another version's is only a miss."""
_MEMORY_BYTES = 512 << 20
_NOT_OF_THE_TOWER = {"text_config", "ofax", "architectures", "dtype", "_name_or_path", CONVERSIONS}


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
    processor: ChatProcessor, pictures: Sequence[Picture], device: torch.device
) -> dict[str, Tensor]:
    own = [{**processor.pixels_of(picture), **picture.layout} for picture in pictures]
    return {name: t.to(device, non_blocking=True) for name, t in join_pictures(own).items()}


class FrozenTower:
    """The image encoder with its connector. Valid only while their weights stay as they are.

    It encodes one picture at a time. So a picture's features do not depend on its neighbours in a
    batch, and are the same to the bit whether they are made now or come from the cache.
    """

    def __init__(self, network: Any, processor: ChatProcessor) -> None:
        self._network = network
        self._processor = processor
        self._disk: DiskCache | None = None
        self._memory = FeatureCache(0)
        self.cached = 0, 0.0
        """The pictures that it has put on disk, and the seconds that they took."""

    def __deepcopy__(self, _memo: Any) -> Self:
        """A copy of a model has the same frozen weights."""
        return self

    def keep_in(self, cache: DiskCache) -> None:
        self._disk = self._processor.features = cache

    def identity(self, precision: str, device: torch.device) -> str:
        """All that decides a picture's features, apart from the picture."""
        settings = {
            "format": FORMAT_VERSION,
            "precision": precision,
            "device": device.type,
            "libraries": [importlib.metadata.version(name) for name in ("torch", "transformers")],
            "config": _of_the_tower(self._network.config.to_dict()),
            "pictures": self._processor.describe(),
        }
        digest = hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode())
        state = tower_of(self._network).state_dict(keep_vars=True).values()
        statistics = [tensor for tensor in state if not isinstance(tensor, nn.Parameter)]
        for tensor in (*image_parameters(self._network), *statistics):
            digest.update(tensor_bytes(tensor))
        return digest.hexdigest()

    def separate(self, device: torch.device) -> None:
        """Goes on with a copy of the network that has the tower's weights, and no others."""
        own = set(image_parameters(self._network))
        stand_ins: dict[int, Any] = {
            id(weight): nn.Parameter(weight.data if weight in own else weight.new_empty(0), False)
            for weight in self._network.parameters()
        }
        self._network = copy.deepcopy(self._network, stand_ins).to(device).eval()

    @contextmanager
    def remembering(self) -> Iterator[None]:
        """Also keeps features in memory while the block lasts, for questions that share them."""
        self._memory = FeatureCache(_MEMORY_BYTES, "cpu")
        try:
            yield
        finally:
            self._memory = FeatureCache(0)

    def inputs(self, pictures: Sequence[Picture], device: torch.device) -> dict[str, Any]:
        """What the network takes in place of these pictures' pixels."""
        found = self._memory.lookup(
            [picture.key for picture in pictures],
            lambda rows: [self._features(pictures[row], device) for row in rows],
        )
        found = tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), found)
        tokens, *deeper = map(_join, zip(*found, strict=True))
        output = _output_type()(pooler_output=tokens, deepstack_features=deeper or None)
        return {"mm_encoder_outputs": {"image": output}}

    def _features(self, picture: Picture, device: torch.device) -> Features:
        if self._disk and (stored := self._disk.get(picture.key)):
            return torch.load(io.BytesIO(stored), weights_only=True)
        began = time.perf_counter()
        features = self._encode(picture, device)
        if self._disk:
            file = io.BytesIO()
            torch.save(tree_map_only(Tensor, lambda t: t.to("cpu", copy=True), features), file)
            self._disk.put(picture.key, file.getvalue())
            self.cached = self.cached[0] + 1, self.cached[1] + time.perf_counter() - began
        return features

    @torch.no_grad()
    def _encode(self, picture: Picture, device: torch.device) -> Features:
        """The features that stand for the picture's tokens, and then any that Qwen3-VL adds to
        deeper layers. Each is one tensor, or a list of them.
        """
        encode = self._network.base_model.get_image_features
        accepted = inspect.signature(encode).parameters
        pixels = pixel_inputs(self._processor, [picture], device)
        with fused_activations(tower_of(self._network), device):
            result = encode(**{k: v for k, v in pixels.items() if k in accepted}, return_dict=True)
        layers = [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]
        return [layer if isinstance(layer, Tensor) else list(layer) for layer in layers]


def _join(layers: Sequence[Features]) -> Features:
    """One layer's features of several pictures, in the form in which the tower gave them."""
    if isinstance(layers[0], Tensor):
        return torch.cat(list(layers))
    return [piece for layer in layers for piece in layer]


def _of_the_tower(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _of_the_tower(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in _NOT_OF_THE_TOWER
    }


@functools.cache
def _output_type() -> Any:
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    @dataclass
    class TowerOutput(BaseModelOutputWithPooling):
        deepstack_features: Any = None

    return TowerOutput
