"""One rank's micro-batches for each step.

Step s (counting from 1) takes the sampler's positions (s-1)·B to s·B - 1, and the ranks deal
them out like cards. A rank sorts its share by length before cutting it into micro-batches: that
changes no gradient, and saves most of the padding.
"""

import itertools
import resource
import shutil
import signal
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from datasets_wds.dataset import ShardDataset
from datasets_wds.sampler import Draw, TemperatureSampler, shuffled
from ofax.common.console import log
from ofax.common.threads import ordered_map
from ofax.errors import OfaxError
from ofax.models.base import Batch, Processor
from ofax.records import Prompt
from ofax.tasks import get_task

_SHARED_BYTES = 1 << 30
_REMOTE_READS = 16
"""Range requests that each worker has in flight."""


@dataclass(frozen=True)
class Step:
    number: int
    batches: list[Batch]
    examples: dict[str, int]
    """How many of each task the step holds, over all ranks."""

    def pin_memory(self) -> "Step":
        return Step(self.number, [batch.pin_memory() for batch in self.batches], self.examples)


@dataclass(eq=False)
class StepLoader(IterableDataset[Step | OfaxError]):
    datasets: Mapping[str, ShardDataset]
    sampler: TemperatureSampler
    processor: Processor
    steps: range
    batch_size: int
    micro_batch_size: int
    rank: int = 0
    ranks: int = 1
    explanations: bool = True
    all_answers: bool = False
    all_explanations: bool = False
    shuffle_choices: bool = False

    def _prompt(self, draw: Draw) -> Prompt:
        task, example = get_task(draw.task), self.datasets[draw.task][draw.example]
        if self.shuffle_choices and (count := len(example.choices)):
            key = f"{self.sampler.seed}/{draw.task}/{draw.example}/{draw.epoch}"
            example = task.reordered(example, [shuffled(i, count, key) for i in range(count)])
        target = task.target(
            example,
            explain=self.explanations,
            turn=draw.epoch if self.all_answers else 0,
            explanation_turn=draw.epoch if self.all_explanations else 0,
        )
        return task.prompt(example, target)

    def load(self, worker: int = 0, workers: int = 1) -> Iterator[Step]:
        steps = self.steps[worker::workers]
        planned, to_fetch = itertools.tee(self.sampler.step(n, self.batch_size) for n in steps)
        mine = (draw for draws in to_fetch for draw in draws[self.rank :: self.ranks])
        share = self.batch_size // self.ranks
        prompts: Iterator[Prompt] = map(self._prompt, mine)
        if any(dataset.storage.remote for dataset in self.datasets.values()):
            prompts = ordered_map(self._prompt, mine, _REMOTE_READS, max(share, _REMOTE_READS))
        for number, draws in zip(steps, planned, strict=True):
            groups = self.processor.batches(itertools.islice(prompts, share), self.micro_batch_size)
            counts = Counter(draw.task for draw in draws)
            longest_first = list(groups)[::-1]  # The others then fit in the memory that it frees.
            yield Step(number, longest_first, {task: counts[task] for task in self.datasets})

    def __iter__(self) -> Iterator[Step | OfaxError]:
        worker = get_worker_info()
        try:
            yield from self.load(worker.id, worker.num_workers) if worker else self.load()
        except OfaxError as error:
            yield error  # Raised here, torch would bury its message in a traceback.

    @contextmanager
    def start(
        self, workers: int, *, pin_memory: bool = False, fork: bool = True
    ) -> Iterator[Iterator[Step]]:
        """Starts `workers` processes that prepare steps ahead. With none, this process does.

        Forking is quick, but a forked worker keeps its own copy of all that we later overwrite.
        """
        # Each tensor that a worker sends holds two descriptors, and a step can have hundreds.
        hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        if workers and (free := shutil.disk_usage("/dev/shm").free) < _SHARED_BYTES:
            log.warning(
                f"/dev/shm has only {free >> 20} MB free, too little for loader workers, so there "
                "will be none. In Docker, pass --shm-size 8g."
            )
            workers = 0
        loader = DataLoader(
            self,
            batch_size=None,
            num_workers=workers,
            pin_memory=pin_memory,
            worker_init_fn=_leave_signals_to_the_trainer,
            multiprocessing_context=("fork" if fork else "spawn") if workers else None,
            generator=torch.Generator(),  # Leaves the global generator to dropout.
        )
        steps: Any = iter(loader)
        try:
            yield map(_unwrap, steps)
        finally:
            if workers:  # They ignore the SIGTERM with which Python would end them at exit.
                steps._shutdown_workers()
                for process in steps._workers:
                    process.kill()


def _unwrap(step: Step | OfaxError) -> Step:
    if isinstance(step, OfaxError):
        raise step
    return step


def _leave_signals_to_the_trainer(_worker: int) -> None:
    """A signal to the whole job must not end a worker while its rank finishes a step and saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
