"""Safetensors files, and accounting for every tensor in one."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ofax.common.files import atomic_file
from ofax.errors import OfaxError, abridge

WEIGHTS = "model.safetensors"
_DTYPES = {
    torch.float32: "F32",
    torch.float64: "F64",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_HEADER_BYTES_PER_TENSOR = 320


def tensor_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def write_tensors(
    path: Path, tensors: Iterable[tuple[str, Tensor]], at_most: int, notes: Mapping[str, Any]
) -> None:
    """Writes up to `at_most` tensors as they come, holding one at a time.

    The safetensors library wants them all in memory, which for a model spread over ranks would
    be a second full copy. So room is left for the header, which the format lets end in spaces.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "ofax": json.dumps(notes)}}
    room = (len(json.dumps(header)) + _HEADER_BYTES_PER_TENSOR * at_most) // 64 * 64 + 120
    with atomic_file(path) as file:
        file.seek(8 + room)
        offset = 0
        for name, tensor in tensors:
            span = [offset, offset + tensor.nbytes]
            offset += tensor.nbytes
            shape = list(tensor.shape)
            header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": shape, "data_offsets": span}
            file.write(tensor_bytes(tensor))
        encoded = json.dumps(header, separators=(",", ":")).encode()
        if len(encoded) > room:
            raise RuntimeError(f"The header of {path} outgrew its {room} bytes.")
        file.seek(0)
        file.write(room.to_bytes(8, "little") + encoded.ljust(room))


def _open(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise OfaxError(f"Cannot read {path} ({error}). Copy or download it again.") from None


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _open(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}


def read_notes(path: Path) -> dict[str, Any]:
    with _open(path) as file:
        return json.loads((file.metadata() or {}).get("ofax", "{}"))


def check_tensors(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], origin: object
) -> None:
    problems = [f"missing: {name}" for name in wanted if name not in found]
    problems += [f"unknown: {name}" for name in found if name not in wanted]
    problems += [
        f"misshapen: {name} is {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    if problems:
        raise OfaxError(
            f"The tensors in {origin} are not those of the model that it describes. "
            f"Use the file as it was published or saved.{abridge(problems, 20)}"
        )
