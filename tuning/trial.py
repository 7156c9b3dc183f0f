"""One trial, inside a Ray worker: `fit`, reporting each validation to Tune."""

import math
import os
import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.console import configure
from ofax.common.files import exclusive
from ofax.errors import OfaxError
from ofax.tracking.store import SWEEP_FILE
from trainer.run.folder import STEPS
from trainer.settings.config import TrainConfig
from tuning import folder
from tuning.cluster import SUPERVISOR_CPUS, Placement
from tuning.folder import Trial
from tuning.space import Point, Space

Listener = Callable[[dict[str, Any]], bool]
Failure = tuple[str, str]
"""A status, and its cause."""

_DIVERGED_AT = 2
"""A validation loss this many times the first step's has diverged, even if it is finite."""


@dataclass(frozen=True)
class Job:
    """All that a worker on any node needs to know."""

    space: Space
    sweep: Path
    metric: str
    placement: Placement
    variables: Mapping[str, str]
    tags: Mapping[str, str]


def run_trial(proposed: Point, job: Job) -> None:
    from ray import tune

    point = job.space.point(proposed)
    if not (job.sweep / SWEEP_FILE).exists():
        raise OfaxError(
            f"This node cannot see {job.sweep}. Put --out on storage that all nodes share."
        )
    trial, reported = Trial.at(job.sweep, point), set()
    config = job.space.config(point, trial.path)

    def report(result: dict[str, Any]) -> None:
        """If ASHA stops the trial, this does not return."""
        examples = result["step"] // config.eval_every * job.space.interval
        examples = (
            job.space.budget
            if result["step"] == config.max_steps
            else min(examples, job.space.budget - 1)
        )
        value = folder.objective(result, job.metric)
        if value is not None and result["step"] not in reported:
            reported.add(result["step"])
            tune.report({"examples": examples, "objective": value})

    def listener(result: dict[str, Any]) -> bool:
        first_loss = next((row["loss"] for row in trial.run.rows(STEPS) if row["loss"]), None)
        comparable = not config.objective_settings.generates
        limit = _DIVERGED_AT * first_loss if first_loss and comparable else math.inf
        if result["loss"] is None or result["loss"] > limit:
            trial.mark(
                folder.DIVERGED,
                f"The validation loss was {result['loss']} at step {result['step']}.",
            )
            return False
        if result["step"] < config.max_steps:  # The last is reported once the run is safe on disk.
            report(result)
        return True

    def replay(last: int) -> None:
        for result in trial.validations():
            if result["step"] <= last:
                report(result)

    if not trial.settled:
        _wait_for_earlier_worker(trial)
        trial.mark(folder.RUNNING, point=point)
        replay(config.max_steps - 1)  # A resumed sweep's scheduler knows nothing yet.
        run = _fit if job.placement.ranks == 1 else _fit_with_ray_train
        failure = run(config, job, listener)
        if not trial.settled:
            trial.mark(*failure or (folder.COMPLETED,))
    replay(config.max_steps)


def _wait_for_earlier_worker(trial: Trial) -> None:
    """The workers of a driver that was killed take some seconds to notice."""
    for _ in range(120):
        try:
            with exclusive(trial.path / ".lock", ""):
                return
        except OfaxError:
            time.sleep(1)


def _fit(config: TrainConfig, job: Job, listener: Listener) -> Failure | None:
    os.environ.update(job.variables)
    configure()

    from trainer.distributed.ranks import join
    from trainer.hardware.plan import OutOfMemory, advice_on_memory_errors
    from trainer.loop import Diverged, fit

    try:
        with advice_on_memory_errors(config, join()):
            fit(config, listener, job.tags)
    except Diverged as error:
        return folder.DIVERGED, str(error)
    except OutOfMemory as error:
        return folder.OUT_OF_MEMORY, str(error)
    except OfaxError as error:
        return folder.FAILED, str(error)
    return None


def _rank(config: TrainConfig, job: Job, outbox: Any, inbox: Any) -> None:
    """One of Ray Train's workers. Only the trial's process may talk to Tune, so this asks it."""

    def ask(result: dict[str, Any]) -> bool:
        outbox.put(result)
        return bool(inbox.get())

    if failure := _fit(config, job, ask):
        outbox.put(failure)
        raise OfaxError(failure[1])  # Ray Train then ends the other ranks.


def _fit_with_ray_train(config: TrainConfig, job: Job, listener: Listener) -> Failure | None:
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from ray.util.queue import Queue

    placement = job.placement
    results, replies = (Queue(actor_options={"num_cpus": 0}) for _ in range(2))
    resources = {"CPU": round(placement.cpus - SUPERVISOR_CPUS, 3), "GPU": placement.gpus}
    trainer = TorchTrainer(
        lambda: _rank(config, job, results, replies),
        scaling_config=ScalingConfig(
            num_workers=placement.ranks,
            use_gpu=bool(placement.gpus),
            resources_per_worker=resources,
        ),
        run_config=RunConfig(storage_path=str(job.sweep / ".ray"), name=f"train-{time.time_ns()}"),
    )
    failure = None
    with ThreadPoolExecutor(1) as thread:
        training = thread.submit(trainer.fit)
        while not (training.done() and results.empty()):
            try:
                message = results.get(timeout=0.5)
            except queue.Empty:
                continue
            if isinstance(message, tuple):
                failure = failure or message
                continue
            going_on = False
            try:
                going_on = listener(message)
            finally:
                replies.put(going_on)
        if failure is None:
            training.result()
    return failure
