"""Which device to compute on, and in what precision."""

import os
from contextlib import AbstractContextManager

import torch

from ofax.errors import OfaxError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def local_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    return torch.device("cpu")


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 does not count: it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def choose_precision(precision: str, device: torch.device) -> str:
    """Turns `auto` into bf16 where the hardware has it, and into fp32 elsewhere."""
    if precision == "auto":
        return "bf16" if has_native_bf16(device) else "fp32"
    if precision not in DTYPES:
        raise OfaxError(f"There is no precision {precision!r}. Use auto, fp32, bf16 or fp16.")
    return precision


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Weights are always fp32; `precision` is that of matrix products and convolutions."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])
