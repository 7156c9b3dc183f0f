"""The training command, as `trainer/main.py` and `ofax train` share it."""

import argparse
from collections.abc import Callable
from typing import Any, TypeVar

from ofax.common.console import is_first_rank, print_json
from trainer.config import TrainConfig
from trainer.distributed.launch import launch
from trainer.flags import add_training_flags, training_config
from trainer.result import Run

T = TypeVar("T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="Rehearse the whole job in a few steps, and print what the real one will take.",
    )
    parser.add_argument("--json", action="store_true", help="Print the result as JSON.")
    add_training_flags(parser)


def run(arguments: argparse.Namespace, ranks: int) -> int:
    """`ranks` are started here. Under a launcher it is 1: this process is one of the launcher's."""
    config = training_config(arguments)
    if arguments.dry_run:
        if forecast := start(_rehearse, config, ranks):
            print_json(forecast.as_json()) if arguments.json else print(forecast.describe())
            forecast.require_disk()
        return 0
    result = start(train, config, ranks)
    if is_first_rank():
        print_json(_as_json(result)) if arguments.json else print(_describe(result), end="")
    return exit_status(result)


def start(job: Callable[[TrainConfig], T], config: TrainConfig, ranks: int) -> T:
    config.micro_size(max(ranks, 1))
    return launch(ranks, job, config)


def exit_status(result: Run) -> int:
    return 128 + result.signal if result.signal else 0


def train(config: TrainConfig) -> Run:
    from trainer import job  # Only the ranks need torch, not the process that starts them.

    return job.train(config)


def _rehearse(config: TrainConfig) -> Any:
    from trainer.hardware.dry_run import dry_run

    return dry_run(config)


def _describe(result: Run) -> str:
    from ofax.evaluation.tables import render_scores

    if not result.finished:
        return ""
    lines = [f"Finished at step {result.step:,}. The model is in {result.model}"]
    if result.scores:
        lines += [f"Each task's report is in {result.folder}/eval", render_scores(result.scores)]
    lines += [f"Registered as {result.registered}."] if result.registered else []
    return "\n".join(lines) + "\n"


def _as_json(result: Run) -> dict[str, Any]:
    return {
        "folder": str(result.folder),
        "model": str(result.model) if result.model.exists() else None,
        **{name: getattr(result, name) for name in ("step", "finished", "scores", "registered")},
    }
