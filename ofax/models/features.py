"""Remembers, in memory, what an image encoder made of the images that it saw last."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Features = Any
"""A tensor, or lists and dictionaries of them."""


class FeatureCache:
    """Valid only while the encoder's weights stay as they are."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._free_bytes = self._capacity
        self._entries: OrderedDict[Hashable, Features] = OrderedDict()

    def lookup(
        self, keys: Sequence[Hashable], compute: Callable[[list[int]], list[Features]]
    ) -> list[Features]:
        """Each key's features. `compute` gets one row number for each key that is not known."""
        unknown = {key: row for row, key in enumerate(keys) if key not in self._entries}
        if unknown:
            for key, features in zip(unknown, compute(list(unknown.values())), strict=True):
                # A view would keep its whole batch alive.
                copied = (
                    tree_map_only(Tensor, Tensor.clone, features) if self._capacity else features
                )
                self._entries[key] = copied
                self._free_bytes -= _bytes(features)
        found = [self._entries[key] for key in keys]
        for key in keys:
            self._entries.move_to_end(key)
        while self._free_bytes < 0:
            _, oldest = self._entries.popitem(last=False)
            self._free_bytes += _bytes(oldest)
        return found


def _bytes(features: Features) -> int:
    return sum(tensor.nbytes for tensor in tree_leaves(features))
