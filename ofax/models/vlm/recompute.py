"""Keeps about a quarter fewer activations, by recomputing those that cost next to nothing.

A gated feed-forward block computes `down(act(gate) * up)`. Autograd keeps four wide tensors for it:
`gate`, `up`, `act(gate)` and their product. The last two follow from the first two by one
elementwise operation each. So they are dropped, and made again in the backward pass, to the bit.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Recipe = Callable[[], Tensor]


def recomputing_gates() -> AbstractContextManager[Any]:
    """Surrounds a forward pass. Layers under activation checkpointing are left to that."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, lambda recipe: recipe())


def _pack(tensor: Tensor) -> Recipe:
    """Autograd's graph says how a tensor was made, so this depends on no model's code."""
    node: Any = tensor.grad_fn
    if node is None:  # It may be a weight, whose memory ZeRO-3 must be free to take away.
        return lambda: tensor
    if _name(node) == "ViewBackward0":  # A linear layer flattens its input.
        node = node.next_functions[0][0]
    recipe = _activation(node) or _gated(node)
    if recipe is None or tensor._version:
        return tensor.detach().detach
    shape = tensor.shape
    return lambda: recipe().reshape(shape)


def _activation(node: Any) -> Recipe | None:
    if _name(node) == "SiluBackward0":
        return lambda: functional.silu(node._saved_self)
    if _name(node) == "GeluBackward0":
        return lambda: functional.gelu(node._saved_self, approximate=node._saved_approximate)
    return None


def _gated(node: Any) -> Recipe | None:
    if _name(node) != "MulBackward0":
        return None
    (gate, _), (up, _) = node.next_functions
    if up is None or _activation(gate) is None:
        return None
    return lambda: node._saved_self * node._saved_other


def _name(node: Any) -> str:
    return type(node).__name__
