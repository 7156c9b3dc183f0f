"""Two sides that take turns, each in a process of its own, and the ratio of their figures."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

from benchmarks.sides import Side, work_on_request
from ofax.common.console import log
from trainer.settings.config import TrainConfig

Call = Callable[..., Any]


@contextmanager
def started(kind: type[Side], config: TrainConfig) -> Iterator[Call]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=work_on_request, args=(kind, config, theirs))
    process.start()
    theirs.close()

    def call(*request: Any) -> Any:
        ours.send(request)
        return ours.recv()

    try:
        yield call
    finally:
        if process.is_alive():
            ours.send(None)
        process.join()


def line(case: str, unit: str, ours: list[float], other: list[float]) -> dict[str, Any]:
    """Each turn's two figures are for the same rows, so the ratio is the median of the turns'."""
    ratios = [theirs / mine for mine, theirs in zip(ours, other, strict=True)]
    log.info(
        f"{case}: "
        + ", ".join(f"{a:.2f} against {b:.2f}" for a, b in zip(ours, other, strict=True))
    )
    medians = {"ours": median(ours), "peer": median(other), "ratio": median(ratios)}
    return {"case": case, "unit": unit, **medians, "spread": [min(ratios), max(ratios)]}
