"""transformers' cache of keys and values, with less copying, in the type that attention takes."""

import copy
import functools
from typing import Any

from torch import Tensor

from ofax.common.hardware import autocast_dtype

_SPARE_TOKENS = 32


def new_cache(network: Any) -> Any:
    """For passes without gradients. None for a model that must make its own."""
    from transformers.cache_utils import DynamicLayer

    if network.config.is_encoder_decoder or not network._supports_default_dynamic_cache():
        return None
    cache_type, layer_type = _types()
    cache = cache_type(config=network.config)
    cache.layers = [layer_type() if type(own) is DynamicLayer else own for own in cache.layers]
    return cache


def copy_to_reorder(cache: Any) -> Any:
    """Reordering makes new keys and values, so this need not copy them."""
    held = (vars(layer).get(name) for layer in cache.layers for name in ("keys", "values", "room"))
    return copy.deepcopy(cache, {id(each): each for each in held})


@functools.cache
def _types() -> tuple[Any, Any]:
    from transformers.cache_utils import DynamicCache, DynamicLayer

    class LoweredCache(DynamicCache):
        def update(self, keys: Tensor, values: Tensor, *more: Any, **named: Any) -> Any:
            """Rotating them leaves keys in fp32. Attention would lower them again in each step."""
            dtype = autocast_dtype(keys.device)
            return super().update(keys.to(dtype), values.to(dtype), *more, **named)

    class GrowingLayer(DynamicLayer):
        """Its parent copies all that it holds for each new token."""

        room: tuple[Tensor, ...] = ()
        """The keys and the values, each followed by spare places."""

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:
            if not self.is_initialized:
                self.lazy_initialization(keys, values)
            start = self.get_seq_length()
            end = start + keys.shape[2]
            if not self.room or end > self.room[0].shape[2]:
                self.room = _with_room(self.keys, keys, end), _with_room(self.values, values, end)
            for room, new in zip(self.room, (keys, values), strict=True):
                room[:, :, start:end] = new
            return self._hold(end)

        def reorder_cache(self, rows: Any) -> None:
            self.room = tuple(room.index_select(0, rows) for room in self.room)
            if self.room:
                self._hold(self.get_seq_length())

        def _hold(self, length: int) -> tuple[Any, Any]:
            self.keys, self.values = (room[:, :, :length] for room in self.room)
            return self.keys, self.values

    return LoweredCache, GrowingLayer


def _with_room(held: Any, new: Tensor, length: int) -> Tensor:
    room = new.new_empty(*new.shape[:2], length + _SPARE_TOKENS, new.shape[3])
    if held.numel():
        room[:, :, : held.shape[2]] = held
    return room
