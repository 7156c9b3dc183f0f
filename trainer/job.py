"""A whole training job: fit, then test and register the finished model if that was asked for."""

import gc
import signal
from pathlib import Path

import torch

from ofax.console import log
from ofax.evaluation.report import REPORT
from ofax.evaluation.score import SCORES
from ofax.evaluation.tables import render_scores
from ofax.predict import Predictor
from ofax.text import read_json_object
from trainer.config import TrainConfig
from trainer.data import open_data
from trainer.evaluate import generate, score_folders
from trainer.loop import fit
from trainer.plan import advice_on_memory_errors
from trainer.ranks import Ranks, join
from trainer.registration import headline, log_figures, register_run
from trainer.run_folder import RunFolder


def train(config: TrainConfig) -> int:
    """Every rank calls this. It returns the exit status, which for a signal is 128 + its number."""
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
        return 128 + result.signal if result.signal else 0
    if ranks.first:
        print(f"Finished at step {result.step:,}. The model is in {folder.model}", flush=True)
    if config.test:
        _test(config, folder, ranks)
    if config.register_as and ranks.first:
        print(register_run(folder, config.register_as).describe())
    return 0


def _test(config: TrainConfig, folder: RunFolder, ranks: Ranks) -> None:
    tests = open_data(config).held_out("test")
    outs = {folder.evaluation(task, "test"): {task: dataset} for task, dataset in tests.items()}

    def done(out: Path) -> bool:
        """For these very test rows. If they have changed, `generate` says so."""
        data = {task: dataset.split.fingerprint for task, dataset in outs[out].items()}
        return (out / REPORT).exists() and read_json_object(out / SCORES)["data"] == data

    if ranks.on_first(lambda: all(map(done, outs))):
        return
    gc.collect()  # The engine's memory is held by reference cycles.
    torch.cuda.empty_cache()
    predictor = Predictor.load(str(folder.model), config.precision)
    for out, datasets in outs.items():
        generate(predictor, datasets, out, ranks, 4 * config.micro_size(ranks.count))
    if ranks.first:
        scores = score_folders(outs, run=folder.path)
        print(render_scores(scores), flush=True)
        log_figures(folder, {"test": headline(scores)})
