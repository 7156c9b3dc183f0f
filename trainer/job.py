"""A whole training job: fit, then test and register the finished model if that was asked for."""

import itertools
import signal
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.evaluation.protocols import Scoring
from ofax.evaluation.report import REPORT
from ofax.evaluation.score import SCORES, read_scores
from ofax.predict import Predictor
from trainer.config import TrainConfig
from trainer.data import open_data
from trainer.distributed.ranks import Ranks, join
from trainer.evaluate import differences, generate, score_folders, settings_of
from trainer.hardware.plan import advice_on_memory_errors
from trainer.loop import fit
from trainer.registration import headline, log_figures, register_run
from trainer.result import Run
from trainer.run_folder import RunFolder


def train(config: TrainConfig) -> Run:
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
        return Run(folder.path, result.step, False, result.signal)
    scores = _test(config, folder, ranks) if config.test else None
    registers = config.register_as if ranks.first else None
    registered = register_run(folder, registers).uri if registers else None
    return Run(folder.path, result.step, True, 0, scores, registered)


def _test(config: TrainConfig, folder: RunFolder, ranks: Ranks) -> dict[str, Any] | None:
    tests = open_data(config).held_out("test")
    outs = {folder.evaluation(task, "test"): {task: dataset} for task, dataset in tests.items()}

    asking = config.asking(folder.model, folder.choices()["precision"])
    predictor = Predictor.load(asking, with_digest=True)

    def is_done(out: Path) -> bool:
        """What earlier weights, or other test rows, gave in this folder is set aside."""
        if differing := differences(out, settings_of(predictor, outs[out])):
            free = (out.with_name(f"{out.name}.earlier-{number}") for number in itertools.count(1))
            kept = out.rename(next(path for path in free if not path.exists()))
            log.warning(f"{out} differed in {' and '.join(differing)}, and is now {kept}.")
        return (out / REPORT).exists()

    if ranks.on_first(lambda: all(list(map(is_done, outs)))):
        return _saved_scores(outs) if ranks.first else None
    log.info(f"Training is done. Testing {folder.model}")
    for out, datasets in outs.items():
        generate(predictor, datasets, out, ranks)
    if not ranks.first:
        return None
    scores = score_folders(outs, Scoring(bertscore_model=config.bertscore_model), str(folder.model))
    log_figures(folder, {"test": headline(scores)})
    return scores


def _saved_scores(outs: Iterable[Path]) -> dict[str, Any]:
    saved = [read_scores(out / SCORES) for out in outs]
    merged = {
        key: {k: v for own in saved for k, v in own[key].items()} for key in ("tasks", "data")
    }
    return saved[0] | merged
