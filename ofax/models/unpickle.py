"""Opens a PyTorch pickle from anywhere without running anything that it names.

torch's `weights_only` refuses a whole file for one unknown object, and fairseq's files hold
settings, meters and other objects beside their tensors. Here tensors and plain containers are
rebuilt, and every other class or function is replaced by one that only keeps its arguments.
"""

import codecs
import collections
import pickle
import zipfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from ofax.errors import OfaxError, first_line


class Inert(dict[Any, Any]):
    """What stands for an unknown object. It takes whatever pickle may put into one."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __new__(cls, *arguments: Any, **_keywords: Any) -> "Inert":
        inert = super().__new__(cls)
        inert.arguments = arguments
        return inert

    def __init__(self, *_arguments: Any, **_keywords: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def append(self, _item: Any) -> None:
        pass

    extend = add = append


def _numpy_scalar(dtype: Inert, data: Any) -> Any:
    code = dtype.arguments[0]
    return np.frombuffer(data, code)[0].item() if code[0] in "biuf" else Inert(dtype, data)


_REBUILT: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "_codecs.encode": lambda text, _encoding: codecs.latin_1_encode(text)[0],  # Bytes.
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
    "torch._utils._rebuild_tensor_v2": lambda storage, offset, size, stride, *_: (
        torch._utils._rebuild_tensor(storage, offset, size, stride)
    ),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A class of its own for each, since a pickle can also set a class's attributes.
        return _REBUILT.get(f"{module}.{name}") or type(name, (Inert,), {})


def read_pickle(path: Path) -> Any:
    module = SimpleNamespace(
        __name__="inert",
        Unpickler=_Unpickler,
        load=lambda file, **options: _Unpickler(file, **options).load(),
    )
    try:
        if zipped := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if any(name.endswith("constants.pkl") for name in archive.namelist()):
                    raise pickle.UnpicklingError("it is a TorchScript program")
        return torch.load(path, "cpu", module, weights_only=False, mmap=zipped)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        reason = first_line(error)
        raise OfaxError(
            f"{path} is not a whole PyTorch checkpoint ({reason}). Download it again."
        ) from None


def fields(value: Any) -> dict[Any, Any]:
    """What a dictionary, an argparse namespace or an omegaconf config holds, by name."""
    if not isinstance(value, dict):
        return {}
    state = value.state if isinstance(value, Inert) and isinstance(value.state, dict) else {}
    held = fields(state["_content"]) if "_content" in state else value or state
    return {name: _leaf(item) for name, item in held.items()}


def _leaf(value: Any) -> Any:
    """omegaconf wraps each value in a node."""
    state = value.state if isinstance(value, Inert) else None
    return state["_val"] if isinstance(state, dict) and "_val" in state else value
