"""Starts LoRA's narrow side along the directions in which a layer's inputs vary most.

This is the idea of EVA (Paischer et al. 2024). A random start mostly sees what all rows share, so a
model sits long on a plateau before it uses the picture. PEFT's EVA goes on until an SVD converges,
whose signs and order rounding can change. A few rounds of subspace iteration from the seeded start
change smoothly with it, so the ranks and the threads do not decide the run.
"""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ofax.models.vlm.weights import ADAPTER

_ROUNDS = 3
_RIDGE = 1e-3
"""Keeps the start where the rows vary in fewer directions than the adapter has."""


class _Moments:
    """Of a layer's inputs, each of length 1, so that a few outsized tokens do not decide."""

    def __init__(self, down: Tensor) -> None:
        self.down = down
        self.product = torch.zeros_like(down)
        self.total = torch.zeros_like(down[0])
        self.count = 0

    def __call__(self, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        with torch.autocast(self.down.device.type, enabled=False):
            tokens = nn.functional.normalize(inputs[0].flatten(0, -2).float(), dim=1)
            self.product += (self.down @ tokens.T) @ tokens
        self.total += tokens.sum(0)
        self.count += len(tokens)

    def turn(self) -> None:
        """Multiplies `down` by the inputs' covariance, and makes its rows orthogonal again."""
        rank, width = self.down.shape
        if not self.count or rank > width:
            return
        mean = self.total / self.count
        turned = self.product / self.count - torch.outer((self.down * mean).sum(1), mean)
        turned += _RIDGE * turned.norm() / self.down.norm() * self.down
        if turned.isfinite().all() and turned.any():
            directions, triangle = torch.linalg.qr(turned.T)
            length = self.down.norm() / rank**0.5
            self.down.copy_((directions * triangle.diagonal().sign()).T * length)


def aim(layers: Collection[Any], read_rows: Callable[[], object]) -> None:
    """The other side of each adapter is still zero, so the model's outputs stay as they are."""
    for _ in range(_ROUNDS):
        moments = [_Moments(layer.lora_A[ADAPTER].weight.data) for layer in layers]
        with ExitStack() as hooks:
            for layer, own in zip(layers, moments, strict=True):
                hooks.enter_context(layer.register_forward_pre_hook(own))
            read_rows()
        for own in moments:
            own.turn()
