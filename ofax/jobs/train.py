"""Training from Python."""

import signal
from pathlib import Path
from typing import Any

from ofax.jobs import Location, as_flags, job
from trainer import command
from trainer.config import resolve
from trainer.result import Run


@job()
def train(
    *,
    task: str | None = None,
    data: Location | None = None,
    model: Location | None = None,
    out: Location | None = None,
    config: Location | None = None,
    ranks: int = 1,
    **settings: Any,
) -> Run:
    """Fine-tunes a model, or resumes the run in `out`. `settings` are any other training flags.

    An interruption saves a checkpoint, and then reaches the caller.
    """
    flags = as_flags({"task": task, "data": data, "model": model, "out": out, **settings})
    run = command.start(command.train, resolve(flags, Path(config) if config else None), ranks)
    if run.signal:
        signal.raise_signal(run.signal)
    return run
