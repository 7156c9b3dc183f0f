"""Spares a vision tower whose weights cannot change from seeing an image twice."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ofax.models.features import FeatureCache, Features
from ofax.models.tensors import tensor_bytes

CAPACITY = 2 << 30
"""About 650 images for SmolVLM-256M."""


class CachedForward:
    """Stands in for the tower's `forward`, so the tower's parameters keep their names.

    It serves towers that take one tile per row. Others, such as Qwen-VL's, which takes a flat
    list of patches, are simply called.
    """

    def __init__(self, tower: nn.Module) -> None:
        self.tower = tower
        self.cache: FeatureCache | None = None
        self._layout: tuple[TreeSpec, list[bool]] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = type(self.tower).forward
        pixels = args[0] if args else kwargs.get("pixel_values")
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        tiled = isinstance(pixels, Tensor) and pixels.ndim == 4
        if self.cache is None or not tiled or len({len(tensor) for tensor in tensors}) > 1:
            return forward(self.tower, *args, **kwargs)

        def compute(rows: list[int]) -> Features:
            def some(value: Any) -> Any:
                return value[rows] if isinstance(value, Tensor) else value

            output = forward(
                self.tower, *map(some, args), **{k: some(v) for k, v in kwargs.items()}
            )
            leaves, structure = tree_flatten(output)
            self._layout = structure, [isinstance(leaf, Tensor) for leaf in leaves]
            return tuple(leaf for leaf in leaves if isinstance(leaf, Tensor))

        on_host = [tensor.cpu() for tensor in tensors]
        keys = [_digest([tensor[row] for tensor in on_host]) for row in range(len(tensors[0]))]
        stacked = map(torch.stack, zip(*self.cache.lookup(keys, compute), strict=True))
        assert self._layout is not None
        structure, marks = self._layout
        return tree_unflatten([next(stacked) if mark else None for mark in marks], structure)


def _digest(tensors: list[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor_bytes(tensor))
    return digest.digest()
