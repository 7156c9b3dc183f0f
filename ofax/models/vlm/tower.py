"""Spares a vision tower whose weights cannot change from seeing an image twice."""

import hashlib
from typing import Any

import torch
from torch import Tensor, nn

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
        self._layout: tuple[type, dict[str, int | None]] | None = None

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
            counts = {k: None if isinstance(v, Tensor) else len(v) for k, v in output.items()}
            self._layout = type(output), counts
            return tuple(t for v in output.values() for t in ([v] if isinstance(v, Tensor) else v))

        on_host = [tensor.cpu() for tensor in tensors]
        keys = [_digest([tensor[row] for tensor in on_host]) for row in range(len(tensors[0]))]
        stacked = map(torch.stack, zip(*self.cache.lookup(keys, compute), strict=True))
        assert self._layout is not None
        kind, counts = self._layout
        return kind(
            **{
                name: next(stacked) if count is None else tuple(next(stacked) for _ in range(count))
                for name, count in counts.items()
            }
        )


def _digest(tensors: list[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor_bytes(tensor))
    return digest.digest()
