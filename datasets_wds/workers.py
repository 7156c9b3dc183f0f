"""Processes that prepare a rank's next steps, within a bounded number of bytes."""

import multiprocessing
import os
import pickle
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from datasets_wds.loader import Step, StepLoader
from ofax.errors import OfaxError

LOOK_AHEAD_BYTES = 1 << 30
"""The prepared steps that may wait for a rank, beyond one from each worker at the start."""
_CLOSED = -1


@contextmanager
def prepared_steps(
    loader: StepLoader, workers: int, *, pin_memory: bool = False, fork: bool = True
) -> Iterator[Iterator[Step]]:
    """Starts `workers` processes that prepare steps ahead. With none, this process does.

    Forking is quick, but a forked worker keeps its own copy of all that we later overwrite.
    """
    if not workers:
        yield _every_step(loader.load(), loader.steps)
        return
    context = multiprocessing.get_context("fork" if fork else "spawn")
    taken = context.RawValue("q", loader.steps.start - 1)
    arriving: Any = iter(
        DataLoader(
            _Workers(loader, taken),
            batch_size=None,
            num_workers=workers,
            pin_memory=pin_memory,
            worker_init_fn=_leave_signals_to_the_trainer,
            multiprocessing_context=context,
            generator=torch.Generator(),  # Leaves the global generator to dropout.
        )
    )

    def noting_progress() -> Iterator[Step]:
        for step in _every_step(arriving, loader.steps):
            taken.value = step.number
            yield step

    try:
        yield noting_progress()
    finally:
        taken.value = _CLOSED
        arriving._shutdown_workers()
        for process in arriving._workers:  # They ignore the SIGTERM that would end them at exit.
            process.kill()


def _every_step(arriving: Iterable[Step | OfaxError], numbers: range) -> Iterator[Step]:
    """Training must never go past a step that got lost."""
    steps = iter(arriving)
    for number in numbers:
        step = next(steps, None)
        if isinstance(step, OfaxError):
            raise step
        if step is None or step.number != number:
            raise OfaxError(
                f"Step {number:,} never arrived from the loader's workers. Run the same command "
                "with --workers 0, to resume from the last checkpoint."
            )
        yield step


@dataclass(frozen=True)
class _Parcel:
    """A pickled step, which arrives as the step itself.

    torch would move a step's tensors to /dev/shm on a thread that drops the step if they do not
    fit. Here the worker tries that itself, and uses the slower pipe if it must.
    """

    content: Tensor | bytearray

    @classmethod
    def of(cls, pickled: bytearray) -> "_Parcel":
        try:
            return cls(torch.frombuffer(pickled, dtype=torch.uint8).share_memory_())
        except RuntimeError:
            return cls(pickled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.content,)


def _unpack(content: Tensor | bytearray) -> Step:
    return pickle.loads(content.numpy().data if isinstance(content, Tensor) else content)


@dataclass(eq=False)
class _Workers(IterableDataset[_Parcel | OfaxError]):
    loader: StepLoader
    taken: Any
    """The number of the last step that the rank has taken, shared by all its workers."""

    def __iter__(self) -> Iterator[_Parcel | OfaxError]:
        worker: Any = get_worker_info()
        rank_process = os.getppid()
        try:
            for step in self.loader.load(worker.id, worker.num_workers):
                pickled = bytearray(pickle.dumps(step))
                following, size = step.number + worker.num_workers, len(pickled)
                yield _Parcel.of(pickled)
                del step, pickled
                while (following - self.taken.value - 1) * size > LOOK_AHEAD_BYTES:
                    if self.taken.value == _CLOSED or os.getppid() != rank_process:
                        return
                    time.sleep(0.02)
        except OfaxError as error:
            yield error  # Raised here, torch would bury its message in a traceback.


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """A signal to the whole job must not end a worker while its rank finishes a step and saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
