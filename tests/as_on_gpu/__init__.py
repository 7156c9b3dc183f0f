"""A CPU that ofax takes for a GPU, with a memory of a chosen size.

Every decision that depends on a GPU then runs for real. Only CUDA's own answers are made up, and
torch.OutOfMemoryError is raised when the live tensors would exceed the memory.

In this process, use `as_on_gpu`. A command gets `variables`, and its ranks then do the same.
"""

import json
import math
import os
import weakref
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

MIB = 2**20


class Memory(TorchDispatchMode):
    def __init__(self, size):
        super().__init__()
        self.size, self.used, self.peak, self.refusals = size, 0, 0, 0
        self._live, self._process = set(), os.getpid()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        allocates = not any(returned.alias_info for returned in function._schema.returns)
        if allocates and os.getpid() == self._process:  # A loader's worker has no GPU.
            for tensor in tree_leaves(result):
                if type(tensor) is torch.Tensor and not tensor.is_meta:
                    self._take(tensor.untyped_storage())
        return result

    def _take(self, storage):
        key, size = storage._cdata, storage.nbytes()
        if key in self._live:
            return
        if self.used + size > self.size:
            self.refusals += 1
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._live.add(key)
        self.used += size
        self.peak = max(self.peak, self.used)
        weakref.finalize(storage, self._give_back, key, size)

    def _give_back(self, key, size):
        self._live.discard(key)
        self.used -= size


@contextmanager
def as_on_gpu(mib=None):
    """Without a size, nothing is counted, which torch.compile needs."""
    from ofax.common import hardware
    from ofax.serving.batching import Batcher

    memory = Memory(mib * MIB if mib else math.inf)
    total = mib * MIB if mib else 2**32
    answer = Batcher._answer

    def answer_within_memory(*arguments):  # A mode belongs to one thread.
        with memory:
            answer(*arguments)

    cuda = {
        "is_bf16_supported": lambda **_: False,
        "set_device": lambda _: None,
        "mem_get_info": lambda _: (total - memory.used, total),
        "memory_reserved": lambda _: memory.used,
        "memory_allocated": lambda _: memory.used,
        "max_memory_reserved": lambda _: memory.peak,
        "reset_peak_memory_stats": lambda _: setattr(memory, "peak", memory.used),
        "get_rng_state": lambda _: torch.get_rng_state(),
        "set_rng_state": lambda *_: None,
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(hardware, "GPU_TYPES", {"cpu"}))
        stack.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        stack.enter_context(mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"))
        if mib:
            stack.enter_context(mock.patch.object(Batcher, "_answer", answer_within_memory))
            stack.enter_context(memory)
        yield memory


def variables(*mib_of_each_rank):
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, (here, here.parent.parent)))
    return {"PYTHONPATH": path, "AS_ON_GPU": json.dumps(mib_of_each_rank)}
