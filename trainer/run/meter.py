"""Throughput, utilisation, time spent waiting for data, the progress bar and the profiler."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from ofax.common.console import log, progress
from ofax.common.threads import Waiting
from trainer.objectives.base import Tallies
from trainer.run.folder import finite

T = TypeVar("T")


class Meter:
    """Each reading covers the steps since the one before, without validation and saving."""

    def __init__(self, step: int, last_step: int, peak_flops: float) -> None:
        self._peak_flops = peak_flops
        self.waiting = Waiting()
        """For steps and for pixels."""
        self._bar = progress("training", last_step, initial=step, unit="step", smoothing=0.05)
        self._first_start = time.perf_counter()
        self._reset()

    def seconds(self) -> float:
        """Since its start, without the pauses."""
        return time.perf_counter() - self._first_start

    def end_at(self, last_step: int) -> None:
        self._bar.total = last_step

    def _reset(self) -> None:
        self._start = time.perf_counter()
        self._examples = 0
        self._flops = 0

    def note_wait(self, seconds: float) -> None:
        self.waiting.add(seconds)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        pause = time.perf_counter() - began
        self._start += pause
        self._first_start += pause

    def count(self, examples: int, flops: int, figure: str) -> None:
        self._flops += flops
        self._examples += examples
        speed = self._examples / (time.perf_counter() - self._start)
        self._bar.set_postfix_str(f"{figure}, {speed:.1f} examples/s", refresh=False)
        self._bar.update()

    def read(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._start
        reading = {
            "examples_per_second": self._examples / seconds,
            "data_wait": self.waiting.take() / seconds,
        }
        if self._flops:
            reading["mfu"] = self._flops / seconds / self._peak_flops
        self._reset()
        return reading

    def close(self) -> None:
        self._bar.close()


def mean_figures(ranks: Iterable[Tallies]) -> dict[str, Any]:
    """The means over all ranks, nested as the log has them."""
    merged: Tallies = defaultdict(list)
    for place, values in (pair for tallies in ranks for pair in tallies.items()):
        merged[place] += values
    figures: dict[str, Any] = {}
    for (*groups, name), values in sorted(merged.items()):
        group = figures.setdefault(groups[0], {}) if groups else figures
        group[name] = finite(sum(values) / len(values)) if values else None
    return figures


def profiled(items: Iterable[T], trace: Path) -> Iterator[T]:
    """Passes `items` on, and records the work on the third, fourth and fifth in `trace`."""

    def save(profiler: torch.profiler.profile) -> None:
        partial = trace.with_name(f".{trace.name}")
        profiler.export_chrome_trace(str(partial))
        log.info(f"Wrote {partial.replace(trace)}")

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as profiler:
        for item in items:
            yield item
            profiler.step()
