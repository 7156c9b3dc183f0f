"""Gives a transformers model its pictures: as pixels, or as what its frozen tower made of them."""

import copy
import functools
import hashlib
import importlib.metadata
import inspect
import io
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ofax.common.cache import DiskCache
from ofax.common.hardware import is_gpu
from ofax.models.batch import Picture
from ofax.models.features import FeatureCache, Features
from ofax.models.tensors import tensor_bytes
from ofax.models.vlm.attention import windows_together
from ofax.models.vlm.cpu import fused_activations
from ofax.models.vlm.processor import ChatProcessor, join_pictures
from ofax.models.vlm.publishing import CONVERSIONS
from ofax.models.vlm.weights import image_parameters, tower_of

FORMAT_VERSION = 2
"""Of a cached entry. It is part of the entry's name, so another version's is only a miss."""
_MEMORY_BYTES = 256 << 20
_TOKENS_IN_A_CALL = 8192
"""On a GPU. That is 20 COCO pictures for Qwen2.5-VL."""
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
    pictures: Sequence[Picture], pixels: Iterator[Mapping[str, Tensor]], device: torch.device
) -> dict[str, Tensor]:
    """It takes as many of `pixels` as there are pictures."""
    own = [{**next(pixels), **picture.layout} for picture in pictures]
    return {name: t.to(device, non_blocking=True) for name, t in join_pictures(own).items()}


class _Layer(NamedTuple):
    """One layer's features of several pictures."""

    tokens: Tensor
    """[tokens, width]"""
    shape: torch.Size | None
    """After the first, if the tower gave one tensor, and not a list."""

    @classmethod
    def of(cls, given: Tensor | Sequence[Tensor]) -> Self:
        if isinstance(given, Tensor):
            return cls(given.flatten(0, -2), given.shape[1:])
        return cls(torch.cat([piece.flatten(0, -2) for piece in given]), None)

    def split(self, counts: list[int]) -> list[Features]:
        """Each picture's, in the form in which the tower gave them."""
        pieces = self.tokens.split(counts) if len(counts) > 1 else [self.tokens]
        return [[own] if self.shape is None else own.view(-1, *self.shape) for own in pieces]


class FrozenTower:
    """The image encoder with its connector. Valid only while their weights stay as they are.

    On a CPU it encodes one picture at a time. So a picture's features are the same to the bit,
    whatever its neighbours. A GPU would then wait for the host, so there it takes many together.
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
        self._memory = FeatureCache(_MEMORY_BYTES)
        try:
            yield
        finally:
            self._memory = FeatureCache(0)

    def forget(self) -> None:
        self._memory.clear()

    def inputs(self, pictures: Sequence[Picture], device: torch.device) -> dict[str, Any]:
        """What the network takes in place of these pictures' pixels."""
        found = self._memory.lookup(
            [picture.key for picture in pictures],
            lambda rows: self._features([pictures[row] for row in rows], device),
        )
        tokens, *deeper = map(_join, zip(*found, strict=True))
        output = _output_type()(pooler_output=tokens, deepstack_features=deeper or None)
        return {"mm_encoder_outputs": {"image": output}}

    def _features(self, pictures: Sequence[Picture], device: torch.device) -> list[Features]:
        found = {}
        for picture in pictures:
            if self._disk and (stored := self._disk.get(picture.key)):
                found[picture.key] = _on(device, torch.load(io.BytesIO(stored), weights_only=True))
        missing = sorted(
            (each for each in pictures if each.key not in found), key=lambda p: p.tokens
        )
        pixels = self._processor.pixels_of(missing)
        for some in _calls(missing, _TOKENS_IN_A_CALL if is_gpu(device) else 0):
            began = time.perf_counter()
            layers = self._encode(some, pixel_inputs(some, pixels, device), device)
            found |= _by_picture(layers, some)
            if self._disk and self._disk.is_storing:
                on_host = _by_picture(
                    [layer._replace(tokens=layer.tokens.cpu()) for layer in layers], some
                )
                self._disk.put_all({key: _as_bytes(own) for key, own in on_host.items()})
                self.cached = (
                    self.cached[0] + len(some),
                    self.cached[1] + time.perf_counter() - began,
                )
        return [found[picture.key] for picture in pictures]

    @torch.no_grad()
    def _encode(
        self, pictures: Sequence[Picture], pixels: Mapping[str, Tensor], device: torch.device
    ) -> list[_Layer]:
        """The features that stand for the pictures' tokens, and then any that Qwen3-VL adds to
        deeper layers.
        """
        encode = self._network.base_model.get_image_features
        accepted = inspect.signature(encode).parameters
        tower = tower_of(self._network)
        with (
            fused_activations(tower, device),
            windows_together(tower) if is_gpu(device) else nullcontext(),
        ):
            result = encode(**{k: v for k, v in pixels.items() if k in accepted}, return_dict=True)
        layers = [result.pooler_output, *(getattr(result, "deepstack_features", None) or ())]
        return list(map(_Layer.of, layers))


def _calls(pictures: Sequence[Picture], most_tokens: int) -> Iterator[list[Picture]]:
    """They come from the smallest, and a call may pad each to its last."""
    some: list[Picture] = []
    for picture in pictures:
        if some and (len(some) + 1) * picture.tokens > most_tokens:
            yield some
            some = []
        some.append(picture)
    if some:
        yield some


def _by_picture(layers: Sequence[_Layer], pictures: Sequence[Picture]) -> dict[bytes, Features]:
    pieces = zip(
        *(layer.split([each.tokens for each in pictures]) for layer in layers), strict=True
    )
    return {picture.key: list(own) for picture, own in zip(pictures, pieces, strict=True)}


def _as_bytes(features: Features) -> bytes:
    file = io.BytesIO()
    torch.save(tree_map_only(Tensor, Tensor.clone, features), file)  # A view brings all its base.
    return file.getvalue()


def _on(device: torch.device, features: Features) -> Features:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device, non_blocking=True), features)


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
