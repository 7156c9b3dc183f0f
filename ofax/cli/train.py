"""Fine-tunes a model on this machine. For several machines, launch trainer/main.py."""

import argparse
from typing import Any

from ofax.cli.arguments import add_json, count
from ofax.cli.flags import add_training_flags, training_config
from ofax.common.console import is_first_rank, print_json, show
from ofax.jobs.train import rehearse, start
from trainer.run.result import Run, describe_outcome


def add_arguments(parser: argparse.ArgumentParser, *, under_launcher: bool = False) -> None:
    own = add_training_flags(parser)
    if under_launcher:
        parser.set_defaults(ranks=1)  # This process is one of the launcher's, and starts no more.
    else:
        own.add_argument(
            "--ranks", type=count, default=1, help="Processes, one per GPU. Default: 1."
        )
    own.add_argument(
        "--dry-run",
        action="store_true",
        help="Rehearse the whole job in a few steps, and print what the real one will take.",
    )
    add_json(own)


def run(arguments: argparse.Namespace) -> int:
    return _dry_run(arguments) if arguments.dry_run else _train(arguments)


def _dry_run(arguments: argparse.Namespace) -> int:
    forecast = rehearse(training_config(arguments), arguments.ranks)
    if forecast is None:  # Only the first rank has it.
        return 0
    if arguments.json:
        print_json(forecast.as_json())
    else:
        show(forecast.describe())
    forecast.require_disk()
    return 0


def _train(arguments: argparse.Namespace) -> int:
    result = start(training_config(arguments), arguments.ranks)
    if is_first_rank() and arguments.json:
        print_json(_as_json(result))
    elif is_first_rank() and result.finished:
        show(_describe(result))
    return exit_status(result)


def exit_status(result: Run) -> int:
    return 128 + result.signal if result.signal else 0


def _describe(result: Run) -> str:
    from ofax.evaluation.reporting.scores import render_scores
    from ofax.models.store import model_notes

    lines = [render_scores(result.scores) if result.scores else describe_outcome(result)]
    kept = model_notes(result.model).get("step", result.step)
    which = "The model" if kept == result.step else f"The best model, of step {kept:,},"
    lines.append(f"Finished at step {result.step:,}. {which} is in {result.model}")
    if result.scores:
        lines.append(f"Each task's report is in {result.folder}/eval")
    if result.registered:
        lines.append(f"Registered as {result.registered}.")
    return "\n".join(lines)


def _as_json(result: Run) -> dict[str, Any]:
    return {
        "folder": str(result.folder),
        "model": str(result.model) if result.model.exists() else None,
        "step": result.step,
        "finished": result.finished,
        "verdict": result.verdict if result.finished else None,
        "scores": result.scores,
        "registered": result.registered,
    }
