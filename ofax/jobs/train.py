"""Starts a training job on any number of ranks, for a command or a Python caller."""

import copy
import signal
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ofax.common.console import in_notebook, is_first_rank, log
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError
from ofax.jobs import Location, as_flags, job
from ofax.keywords import TrainKeywords
from trainer.distributed.launch import launch, listening
from trainer.run.notebook import LiveView
from trainer.run.result import Run, describe_outcome
from trainer.settings.config import TrainConfig, resolve

if TYPE_CHECKING:
    from trainer.hardware.dry_run import Forecast

Callback = Callable[[dict[str, Any]], object]


@job
@shows_keywords(TrainConfig)
def train(
    *,
    task: str | None = None,
    data: Location | None = None,
    model: Location | None = None,
    out: Location | None = None,
    config: Location | None = None,
    ranks: int = 1,
    callbacks: Iterable[Callback] = (),
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Fine-tunes a model, or resumes the run in `out`.

    Most runs need only `task`, `data` and `model`. An interruption saves a checkpoint, and then
    reaches the caller.

    This call:
        config: A TOML or JSON file of settings. Keywords win over it.
        ranks: Processes, one per GPU.
        callbacks: Functions that get each logged line as a dictionary, in this process.
    """
    flags = as_flags({"task": task, "data": data, "model": model, "out": out, **settings})
    resolved = resolve(flags, Path(config) if config else None)
    view = LiveView(resolved.run_folder) if in_notebook() else None
    with listening(_Audience(callbacks, view)):
        run = start(resolved, ranks)
    if view:
        view.show(run)
    elif run.finished and is_first_rank():
        log.info(describe_outcome(run))
    if run.signal:
        signal.raise_signal(run.signal)
    return run


class _Audience:
    """A logger that fails must not cost a run, so its first error becomes a warning."""

    def __init__(self, callbacks: Iterable[Callback], view: Callback | None) -> None:
        self._callbacks: list[Callback] = [callbacks] if callable(callbacks) else list(callbacks)
        if not all(map(callable, self._callbacks)):
            raise OfaxError("`callbacks` must be a list of functions that each take a dictionary.")
        self._callbacks += [view] if view else []
        self._failed: set[int] = set()

    def __call__(self, line: dict[str, Any]) -> None:
        for number, callback in enumerate(self._callbacks, 1):
            try:
                callback(copy.deepcopy(line))
            except Exception as error:
                if number not in self._failed:
                    self._failed.add(number)
                    log.warning(
                        f"Callback {number} raised {error!r} at step {line['step']:,}. Training "
                        "goes on, and its later errors are not shown."
                    )


def _check_ranks(config: TrainConfig, ranks: int) -> None:
    """Before any is started. A batch size that is still to be chosen is checked then."""
    if config.stated("batch_size") or not config.data:
        config.micro_size(max(ranks, 1))


def start(config: TrainConfig, ranks: int) -> Run:
    _check_ranks(config, ranks)
    return launch(ranks, _train_on_each_rank, config)


def rehearse(config: TrainConfig, ranks: int) -> "Forecast | None":
    _check_ranks(config, ranks)
    return launch(ranks, _rehearse_on_each_rank, config)


def _train_on_each_rank(config: TrainConfig) -> Run:
    """Only the ranks need torch, and not the process that starts them."""
    from ofax.jobs.training import train_test_and_register

    return train_test_and_register(config)


def _rehearse_on_each_rank(config: TrainConfig) -> "Forecast | None":
    from trainer.hardware.dry_run import dry_run

    return dry_run(config)
