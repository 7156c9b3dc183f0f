"""Which device to compute on, in what precision, and what it can do.

Every other module asks `is_gpu`, and none names CUDA. So tests/as_on_gpu can send a CPU down each
of a GPU's code paths.
"""

import ctypes
import functools
import gc
import os
import platform
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ofax.common.console import log, owns_process
from ofax.errors import OfaxError, first_line

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
GPU_FILES = Path("/dev")
"""NVIDIA's driver has a file here for each GPU, whatever torch can do with it."""
GPU_TYPES = {"cuda"}
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "bad_alloc",
    "_ALLOC_FAILED",
    "unable to find an engine",  # cuDNN, when no way to convolve has room for its workspace.
)


def is_gpu(device: torch.device) -> bool:
    return device.type in GPU_TYPES


def local_device() -> torch.device:
    """This rank's GPU, or the CPU if the machine has none. An unusable GPU is an error."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    # DeepSpeed's launcher overwrites that variable, and has this one of its own.
    if hidden or os.environ.get("DS_ACCELERATOR") == "cpu":
        return torch.device("cpu")
    if not (torch.cuda.is_available() or any(GPU_FILES.glob("nvidia[0-9]*"))):
        return torch.device("cpu")
    return _working_gpu(int(os.environ.get("LOCAL_RANK", "0")))


def select_device(device: torch.device) -> None:
    """NCCL works on the thread's current GPU."""
    if is_gpu(device):
        torch.cuda.set_device(device)


@functools.cache
def _working_gpu(index: int) -> torch.device:
    try:
        torch.cuda.init()
        if index >= (count := torch.cuda.device_count()):
            raise OfaxError(f"This machine has {count} GPUs. Use fewer ranks.")
        device = torch.device("cuda", index)
        torch.ones(1, device=device).sum().item()  # A GPU that is too old fails only at a kernel.
    except (AssertionError, RuntimeError) as error:  # The first is from a build without CUDA.
        reason = first_line(error)
        raise OfaxError(
            f"This machine has a GPU, and torch {torch.__version__} (built for CUDA "
            f"{torch.version.cuda}) cannot use it: {reason}\nInstall a build of torch that fits "
            "the GPU and the CUDA version that nvidia-smi shows. Under Slurm, ask for the GPU with "
            "--gpus-per-node. To run on the CPU, set DS_ACCELERATOR=cpu."
        ) from None
    return device


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 does not count: it is many times slower than fp32."""
    if is_gpu(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def choose_precision(precision: str, device: torch.device) -> str:
    """Turns `auto` into bf16 where the hardware has it, and into fp32 elsewhere."""
    if precision == "auto":
        return "bf16" if has_native_bf16(device) else "fp32"
    if precision not in DTYPES:
        raise OfaxError(f"There is no precision {precision!r}. Use auto, fp32, bf16 or fp16.")
    if precision == "bf16" and not has_native_bf16(device):
        other = "fp16" if is_gpu(device) else "fp32"
        log.warning(f"This hardware only emulates bf16, slowly. --precision {other} is quicker.")
    return precision


def tune_allocator(device: torch.device, *, return_freed: bool) -> None:
    """Sets what glibc does with freed tensors, for the rest of a command's process.

    Keeping them spares each step its page faults. But ZeRO frees whole copies of a model, and glibc
    would keep the heap in which they lay, so `return_freed` gives each large block back.
    """
    if owns_process() and not is_gpu(device) and platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -3, -4
        mallopt(mmap_threshold, 1 << 20)
        mallopt(mmap_max, 1 << 16 if return_freed else 0)
        mallopt(trim_threshold, 1 << 17 if return_freed else -1)


def release_memory() -> None:
    """Frees what an engine held, which reference cycles keep alive."""
    gc.collect()
    torch.cuda.empty_cache()


def free_memory(device: torch.device) -> int:
    """The bytes that this process could still take on a GPU."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def total_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if is_gpu(device) else psutil.virtual_memory().total


def is_out_of_memory(error: BaseException) -> bool:
    """cuBLAS, cuDNN, NCCL and the CPU's allocator each report it as a plain RuntimeError."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on `device`."""
    if is_gpu(device):
        return torch.cuda.max_memory_reserved(device)
    # Not getrusage, which a process inherits from the one that started it.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def forget_peak(device: torch.device) -> None:
    """`peak_memory` of a GPU then counts from here."""
    if is_gpu(device):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


@functools.cache
def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@functools.cache
def has_onednn() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return on_x86 and torch.backends.mkldnn.is_available()


def fast_linear(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a·bᵀ + bias by the quickest route, without a gradient.

    torch sends fp32 products to MKL, which uses no AVX-512 on AMD processors. oneDNN does, and
    without AVX-512 it is still the quicker of the two for a large `b` in row order.
    """
    can = a.is_cpu and a.dtype == torch.float32 and a.numel() and has_onednn()
    if can and (has_avx512() or (b.is_contiguous() and b.numel() >= 1 << 19)):
        return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")
    return torch.nn.functional.linear(a, b, bias)


@functools.cache
def measure_peak(precision: str, device: torch.device) -> float:
    """The FLOP/s that this device reaches on matrix products that are large for it."""
    for side in (256, 512, 1024, 2048, 4096, 8192):
        matrix = torch.rand(side, side, generator=torch.Generator()).to(device, DTYPES[precision])
        seconds = []
        for multiply in (fast_linear, torch.nn.functional.linear) * 4:
            began = time.perf_counter()
            multiply(matrix, matrix)[0, 0].item()  # Reading a value waits for a GPU to finish.
            seconds.append(time.perf_counter() - began)
        if min(seconds) > 0.008:
            break
    return 2 * side**3 / min(seconds)


@contextmanager
def reliable_kernels() -> Iterator[None]:
    """Turns off two of torch's defaults on a GPU. In training it must surround the backward pass.

    - cuDNN's attention builds a new plan for every length, and its backward pass can give NaN for
      padded batches (pytorch/pytorch#196678).
    - An fp32 convolution would run in TF32, which has three decimal digits.
    """
    convolutions: Any = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    attention, precision = torch.backends.cuda.cudnn_sdp_enabled(), convolutions.fp32_precision
    torch.backends.cuda.enable_cudnn_sdp(False)
    convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(attention)
        convolutions.fp32_precision = precision


def autocast(precision: str, device: torch.device) -> AbstractContextManager[object]:
    """Matrix products and convolutions then run in `precision`, whatever type the weights have."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def autocast_dtype(device: torch.device) -> torch.dtype:
    """The type in which matrix products run here and now."""
    on = torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if on else torch.float32
