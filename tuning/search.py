"""Ray Tune around the trials: Optuna or a grid proposes them, and ASHA stops the poor ones."""

from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Repeater
from ray.tune.search.basic_variant import BasicVariantGenerator
from ray.tune.search.optuna import OptunaSearch

from ofax.common.console import log
from tuning import folder
from tuning.cluster import SUPERVISOR_CPUS
from tuning.folder import Trial
from tuning.space import Range
from tuning.trial import Job, run_trial

REDUCTION = 3
"""At 1, 3, 9, ... validations, a trial goes on only if it is in the best third so far."""


class _RecordingAsha(ASHAScheduler):
    """Writes each verdict into the trial's folder, so that it outlasts this process."""

    def __init__(self, job: Job) -> None:
        space, self._sweep = job.space, job.sweep
        super().__init__(
            time_attr="examples",
            max_t=space.budget + 1,
            grace_period=space.interval,
            reduction_factor=REDUCTION,
        )

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        verdict = super().on_trial_result(controller, trial, result)
        ours = Trial.at(self._sweep, trial.config)
        if ours.note()["status"] != folder.RUNNING:  # It is only retelling its history.
            return str(self.CONTINUE)
        if verdict == self.STOP:
            ours.mark(
                folder.STOPPED,
                f"It was not in the best third after {result['examples']:,} examples.",
            )
        return str(verdict)


class _Endings(tune.Callback):
    def __init__(self, job: Job) -> None:
        self._sweep, self._point = job.sweep, job.space.point

    def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        ours = Trial.at(self._sweep, self._point(trial.config))
        log.info(f"{ours.path.name}: {ours.note()['status']} at step {ours.steps():,}")
        if ours.settled and ours.note()["status"] != folder.COMPLETED:
            ours.prune()

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        point, cause = self._point(trial.config), (trial.get_error() or "").strip()
        ours = Trial.at(self._sweep, point)
        if not ours.settled:  # Ray's own monitor ends a worker when a node's memory runs out.
            status = folder.OUT_OF_MEMORY if "OutOfMemoryError" in cause else folder.FAILED
            ours.mark(status, cause[-1000:], point=point)
        self.on_trial_complete(iteration, trials, trial)


def search(job: Job, limit: int | None) -> None:
    """Trials from an earlier call come first, to tell the scheduler and Optuna what they found."""
    space, placement = job.space, job.placement
    earlier = [trial.note()["point"] for trial in folder.trials(job.sweep)]
    domains = {
        name: (tune.loguniform if axis.logarithmic else tune.uniform)(axis.low, axis.high)
        if isinstance(axis, Range)
        else tune.choice(axis)
        for name, axis in space.axes.items()
    }
    if (grid := space.grid(limit)) is not None:
        points = earlier + [point for point in grid if point not in earlier]
        searcher = BasicVariantGenerator(
            points_to_evaluate=points, max_concurrent=placement.at_once
        )
        count, limits = len(points), {}
    else:
        import optuna

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        # Seeded anew after an interruption, or it would propose the first points again.
        tried = list({str(s): s for s in map(space.setting, earlier)}.values())
        searcher = OptunaSearch(points_to_evaluate=tried, seed=space.base.seed + len(tried))
        count, limits = max(limit or 0, len(tried)), {"max_concurrent_trials": placement.at_once}
        if space.seeds:  # Optuna then hears each setting's mean.
            searcher, count = Repeater(searcher, len(space.seeds)), count * len(space.seeds)
            domains = space.setting(domains)
    alone = placement.ranks == 1
    resources = (
        {"CPU": placement.cpus, "GPU": placement.gpus} if alone else {"CPU": SUPERVISOR_CPUS}
    )
    tuner = tune.Tuner(
        tune.with_resources(
            tune.with_parameters(run_trial, job=job), tune.PlacementGroupFactory([resources])
        ),
        param_space=domains,
        tune_config=tune.TuneConfig(
            metric="objective",
            mode="max",
            search_alg=searcher,
            # It would stop a setting's unlucky seeds, and leave the mean of the others.
            scheduler=None if space.seeds else _RecordingAsha(job),
            num_samples=count,
            **limits,
        ),
        run_config=tune.RunConfig(
            storage_path=str(job.sweep / ".ray"), verbose=0, callbacks=[_Endings(job)]
        ),
    )
    with redirect_stdout(StringIO()):  # Tune prints a banner even when told to be quiet.
        tuner.fit()
