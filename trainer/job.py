"""A whole training job: fit, then test and register the finished model if that was asked for."""

import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.console import log
from ofax.evaluation.report import REPORT
from ofax.evaluation.score import SCORES
from ofax.evaluation.tables import render_scores
from ofax.hardware import release_memory
from ofax.predict import Predictor
from ofax.registry import Registration
from ofax.text import read_json_object
from trainer.config import TrainConfig
from trainer.data import open_data
from trainer.evaluate import generate, score_folders
from trainer.loop import fit
from trainer.plan import advice_on_memory_errors
from trainer.ranks import Ranks, join
from trainer.registration import headline, log_figures, register_run
from trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Report:
    """What a job came to. Only the first rank's has the scores and the version."""

    folder: RunFolder
    step: int
    finished: bool
    signal: int = 0
    scores: dict[str, Any] | None = None
    registration: Registration | None = None

    def describe(self) -> str:
        if not self.finished:
            return ""
        lines = [f"Finished at step {self.step:,}. The model is in {self.folder.model}"]
        lines += [render_scores(self.scores)] if self.scores else []
        lines += [self.registration.describe()] if self.registration else []
        return "\n".join(lines) + "\n"

    def as_json(self) -> dict[str, Any]:
        return {
            "folder": str(self.folder.path),
            "model": str(self.folder.model) if self.folder.model.exists() else None,
            "step": self.step,
            "finished": self.finished,
            "scores": self.scores,
            "registered": self.registration and self.registration.uri,
        }


def train(config: TrainConfig) -> Report:
    """Every rank calls this."""
    if config.data is None:
        log.info(
            "No --data, so this runs the demo's drawn data and model. For real data: "
            f"deepspeed trainer/main.py --task {config.task} --data SHARDS (or: ofax train ...)"
        )
    ranks, folder = join(), RunFolder(config.run_folder)
    with advice_on_memory_errors(config, ranks):
        result = fit(config)
    if not result.finished:
        why = f"on {signal.Signals(result.signal).name} " if result.signal else ""
        again = "The same command" if result.signal else "The same command without --stop-after"
        log.info(f"Paused {why}at step {result.step:,}. {again} resumes {folder.path}.")
        return Report(folder, result.step, False, result.signal)
    scores = _test(config, folder, ranks) if config.test else None
    registers = config.register_as if ranks.first else None
    registration = register_run(folder, registers) if registers else None
    return Report(folder, result.step, True, 0, scores, registration)


def _test(config: TrainConfig, folder: RunFolder, ranks: Ranks) -> dict[str, Any] | None:
    tests = open_data(config).held_out("test")
    outs = {folder.evaluation(task, "test"): {task: dataset} for task, dataset in tests.items()}

    def done(out: Path) -> bool:
        """For these very test rows. If they have changed, `generate` says so."""
        data = {task: dataset.split.fingerprint for task, dataset in outs[out].items()}
        return (out / REPORT).exists() and read_json_object(out / SCORES)["data"] == data

    if ranks.on_first(lambda: all(map(done, outs))):
        return None
    log.info(f"Training is done. Testing {folder.model}")
    release_memory()
    predictor = Predictor.load(str(folder.model), folder.choices()["precision"])
    for out, datasets in outs.items():
        generate(predictor, datasets, out, ranks)
    if not ranks.first:
        return None
    scores = score_folders(outs, run=folder.path)
    log_figures(folder, {"test": headline(scores)})
    return scores
