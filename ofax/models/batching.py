"""Runs a model over prompts in batches, and lets the device say how large those may be."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from ofax.common.console import log
from ofax.common.hardware import is_gpu, is_out_of_memory, release_memory
from ofax.errors import OfaxError
from ofax.models.base import THREADS, Backbone
from ofax.models.batch import Batch, Row, by_picture
from ofax.records import Prompt

T = TypeVar("T")

CPU_BATCH_SIZE = 16
GPU_BATCH_SIZE = 256
USUAL_WIDTH = 4
"""A batch size is for rows with up to so many choices or beams. Wider rows get smaller batches."""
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
        return self.map_rows(work, self._model.processor.encode_all(prompts, THREADS), size)

    def map_rows(
        self, work: Callable[[Batch], Sequence[T]], rows: Sequence[Row], size: int
    ) -> list[T]:
        """The results are in the order of the rows' places."""
        waiting = by_picture(rows, size)
        results: dict[int, T] = {}
        while waiting:
            limit = self._limit
            for batch in self._batches(waiting, min(size, limit or size)):
                found = self._attempt(work, batch)
                if found is None:
                    self._halve(waiting[: len(batch.rows)])
                else:
                    results.update(zip(batch.rows, found, strict=True))
                    waiting = waiting[len(batch.rows) :]
                    self._recover(len(batch.rows))
                if self._limit != limit:
                    break
        return [results[place] for place in sorted(results)]

    def _batches(self, rows: Sequence[Row], size: int) -> Iterator[Batch]:
        processor = self._model.processor
        return processor.with_pixels(processor.in_batches(rows, size, shares=True))

    def _attempt(self, work: Callable[[Batch], Sequence[T]], batch: Batch) -> Sequence[T] | None:
        """None if memory ran out. The error holds the batch's tensors, so it must end here."""
        try:
            return work(batch.to(self._device))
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
