"""Runs a model over prompts in batches, and lets the device say how large those may be."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from ofax.common.console import log
from ofax.common.hardware import is_gpu, is_out_of_memory, release_memory
from ofax.common.threads import usable_cores
from ofax.errors import OfaxError
from ofax.models.base import Backbone, Batch, Row
from ofax.records import Prompt

T = TypeVar("T")

CPU_BATCH_SIZE = 16
GPU_BATCH_SIZE = 256
_RECOVERY_BATCHES = 64
"""After so many full batches, twice the size is tried again: one long row must not slow a server
for good."""


class RowTooLarge(OfaxError):
    pass


class Batching:
    """Halves a batch that runs out of memory, and keeps to the smaller size for a while."""

    def __init__(self, model: Backbone, device: torch.device) -> None:
        self._model = model
        self._device = device
        self.default_size = GPU_BATCH_SIZE if is_gpu(device) else CPU_BATCH_SIZE
        self._limit: int | None = None
        self._lowest_limit: int | None = None
        self._batches_at_limit = 0

    def map(
        self, work: Callable[[Batch], Sequence[T]], prompts: Sequence[Prompt], size: int
    ) -> list[T]:
        """`work` gives a result for each row of a batch. It may be interrupted and called again."""
        waiting = self._model.processor.encode_all(prompts, min(usable_cores(), 8))
        results: dict[int, T] = {}
        while waiting:
            rows = waiting[: min(size, self._limit or size)]
            found = self._attempt(work, rows)
            if found is None:
                self._halve(rows)
                continue
            results.update(zip((row.place for row in rows), found, strict=True))
            waiting = waiting[len(rows) :]
            self._recover(len(rows))
        return [results[place] for place in range(len(prompts))]

    def _attempt(self, work: Callable[[Batch], Sequence[T]], rows: list[Row]) -> Sequence[T] | None:
        """None if memory ran out. The error holds the batch's tensors, so it must end here."""
        try:
            return work(self._model.processor.batch(rows).to(self._device))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
        return None

    def _halve(self, rows: list[Row]) -> None:
        self._model.forget_batch()
        release_memory()
        if len(rows) == 1:
            name = rows[0].prompt.example.place or "This question"
            raise RowTooLarge(
                f"{name}, of {len(rows[0].encoded.source):,} tokens, does not fit in memory even "
                "alone. Shorten it, lower --max-pixels or --beams, or use a larger device."
            )
        self._limit = len(rows) // 2
        self._batches_at_limit = 0
        if self._lowest_limit is None or self._limit < self._lowest_limit:
            log.info(f"A batch of {len(rows)} ran out of memory. Going on with {self._limit}.")
            self._lowest_limit = self._limit

    def _recover(self, size: int) -> None:
        if size == self._limit:
            self._batches_at_limit += 1
            if self._batches_at_limit == _RECOVERY_BATCHES:
                self._limit = 2 * size
                self._batches_at_limit = 0
