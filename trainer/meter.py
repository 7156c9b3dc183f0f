"""Throughput, time spent waiting for data, and the progress bar."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ofax.console import progress

T = TypeVar("T")


class Meter:
    """Each reading covers the steps since the one before, without validation and saving."""

    def __init__(self, step: int, last_step: int) -> None:
        self._bar = progress("training", last_step, initial=step, unit="step", smoothing=0.05)
        self._reset()

    def _reset(self) -> None:
        self._start, self._examples, self._waited = time.perf_counter(), 0, 0.0

    def timing(self, items: Iterable[T]) -> Iterator[T]:
        asked = time.perf_counter()
        for item in items:
            self._waited += time.perf_counter() - asked
            yield item
            asked = time.perf_counter()

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._start += time.perf_counter() - began

    def count(self, examples: int, loss: float) -> None:
        self._examples += examples
        speed = self._examples / (time.perf_counter() - self._start)
        self._bar.set_postfix_str(f"loss {loss:.3f}, {speed:.1f} examples/s", refresh=False)
        self._bar.update()

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._start
        reading = {
            "examples_per_second": self._examples / seconds,
            "data_wait": self._waited / seconds,
        }
        self._reset()
        return reading

    def close(self) -> None:
        self._bar.close()
