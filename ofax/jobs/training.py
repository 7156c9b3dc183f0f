"""A whole training job: fit, then test and register the finished model if that was asked for."""

import itertools
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.evaluation.folder import differences
from ofax.evaluation.reporting.report import REPORT
from ofax.evaluation.score import score
from ofax.evaluation.settings import Scoring
from ofax.jobs.generating import generate, results_in, score_folders, settings_of
from ofax.predict import Predictor
from ofax.results import Scores
from trainer.data import open_data
from trainer.distributed.ranks import Ranks, join
from trainer.hardware.plan import advice_on_memory_errors
from trainer.loop import fit
from trainer.run.doubts import doubts
from trainer.run.folder import RunFolder
from trainer.run.registration import headline, log_figures, register_run
from trainer.run.result import Run
from trainer.run.tracking import mlflow_command
from trainer.settings.config import TrainConfig


def train_test_and_register(config: TrainConfig) -> Run:
    """Every rank calls this."""
    if config.data is None:
        log.info(
            "No --data, so this runs the demo's drawn data and model. For real data: "
            f"deepspeed trainer/main.py --task {config.task} --data SHARDS (or: ofax train ...)"
        )
    ranks = join()
    folder = RunFolder(config.run_folder)
    with advice_on_memory_errors(config, ranks):
        result = fit(config)
    if not result.finished:
        why = f"on {signal.Signals(result.signal).name} " if result.signal else ""
        again = "The same command" if result.signal else "The same command without --stop-after"
        log.info(f"Paused {why}at step {result.step:,}. {again} resumes {folder.path}.")
        return Run(folder.path, result.step, finished=False, signal=result.signal)
    scores = _test(config, folder, ranks) if config.test else None
    if not ranks.first:
        return Run(folder.path, result.step, finished=True)
    registered = register_run(folder, config.register_as).uri if config.register_as else None
    log.info(f"The curves are in MLflow: {mlflow_command(folder)}")
    for warning in doubts(folder):
        log.warning(warning)
    return Run(folder.path, result.step, finished=True, scores=scores, registered=registered)


def _test(config: TrainConfig, folder: RunFolder, ranks: Ranks) -> Scores | None:
    tests = open_data(config).held_out("test")
    outs = {folder.evaluation(task, "test"): {task: dataset} for task, dataset in tests.items()}
    asking = config.asking(folder.model, folder.choices()["precision"])
    predictor = Predictor.load(asking, with_digest=True)

    def set_stale_results_aside() -> None:
        for out, datasets in outs.items():
            _set_aside_if_stale(out, settings_of(predictor, datasets))

    ranks.on_first(set_stale_results_aside)
    scoring = Scoring(bertscore_model=config.bertscore_model)
    if ranks.on_first(lambda: all((out / REPORT).exists() for out in outs)):
        return score(results_in(outs), scoring) if ranks.first else None
    log.info(f"Training is done. Testing {folder.model}")
    for out, datasets in outs.items():
        generate(predictor, datasets, out, ranks)
    if not ranks.first:
        return None
    scores = score_folders(outs, str(folder.model), scoring)
    log_figures(folder, {"test": headline(scores)})
    return scores


def _set_aside_if_stale(out: Path, settings: Mapping[str, Any]) -> None:
    """Keeps what earlier weights, or other test rows, gave in this folder."""
    differing = differences(out, settings)
    if differing:
        names = (out.with_name(f"{out.name}.earlier-{number}") for number in itertools.count(1))
        kept = out.rename(next(path for path in names if not path.exists()))
        log.warning(f"{out} differed in {' and '.join(differing)}, and is now {kept}.")
