"""A CPU that refuses what CUDA refuses, since the tests seldom have a GPU.

Within `SecondDevice()`, whatever is moved to `DEVICE`, made there or computed from such tensors
has its storage marked. It may then meet no tensor of the host's but a scalar or an index.
Backward passes are not watched.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

DEVICE = torch.device("cpu", 1)

_CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_HOST_ONLY = {"numpy", "__array__", "pin_memory"}
_OF_ONE_TYPE = {"layer_norm", "scaled_dot_product_attention"}


class Refused(Exception):
    pass


def _tensors(values):
    return [v for v in tree_leaves(values) if isinstance(v, Tensor) and torch._C._has_storage(v)]


def is_there(value):
    """Whether a tensor or a device is `DEVICE`'s. None for anything else."""
    if isinstance(value, Tensor):
        return any(getattr(t.untyped_storage(), "there", False) for t in _tensors(value))
    if isinstance(value, torch.device | str):
        return str(value) == str(DEVICE)
    return None


def _move(function, args, kwargs):
    source, *rest = args
    named = (place for place in map(is_there, [*rest, *kwargs.values()]) if place is not None)
    there = function is not Tensor.cpu and next(named, is_there(source))
    args, kwargs = tree_map(lambda v: "cpu" if v is DEVICE else v, (args, kwargs))
    moved = function(*args, **kwargs)
    moved = moved if there == is_there(source) else moved.clone()
    moved.untyped_storage().there = there
    return moved


def _check(name, tensors):
    """Of a call that has some tensor on the device."""
    indexed = name in ("__getitem__", "__setitem__") and is_there(tensors[0])
    if not indexed and name not in _CROSSING and any(t.ndim and not is_there(t) for t in tensors):
        raise Refused(f"{name} got tensors of both the host and the device")
    if name in _HOST_ONLY:
        raise Refused(f"{name} got a tensor on the device")
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if name in _OF_ONE_TYPE and len(types) > 1 and not torch.is_autocast_enabled("cpu"):
        raise Refused(f"{name} got tensors of several types")


class SecondDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu"):
            own = DEVICE if function.__self__.__name__ == "device" else False
            return own if is_there(args[0]) else function(*args)
        if function in (Tensor.to, Tensor.cpu):
            return _move(function, args, kwargs)
        given = [tensor for tensor in _tensors((args, kwargs)) if tensor.numel()]
        if there := any(map(is_there, _tensors((args, kwargs)))):
            _check(name, given)
        result = function(*args, **kwargs)
        if there if kwargs.get("device") is None else is_there(kwargs["device"]):
            earlier = {id(tensor.untyped_storage()) for tensor in given}
            for tensor in _tensors(result):
                if id(tensor.untyped_storage()) not in earlier:
                    tensor.untyped_storage().there = True
        return result
