"""The training command, as `trainer/main.py` and `ofax train` share it."""

import argparse

from ofax.common.console import print_json
from trainer.config import TrainConfig
from trainer.distributed.launch import launch
from trainer.flags import add_training_flags, training_config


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
    config.micro_size(ranks)
    return launch(ranks, _rehearse if arguments.dry_run else train, config, arguments.json)


def train(config: TrainConfig, as_json: bool = False) -> int:
    """Returns the exit status, which for a signal is 128 + its number."""
    from trainer import job
    from trainer.distributed.ranks import join

    report = job.train(config)
    if join().first:
        print_json(report.as_json()) if as_json else print(report.describe(), end="", flush=True)
    return 128 + report.signal if report.signal else 0


def _rehearse(config: TrainConfig, as_json: bool) -> None:
    from trainer.dry_run import dry_run

    if forecast := dry_run(config):
        print_json(forecast.as_json()) if as_json else print(forecast.describe(), flush=True)
        forecast.require_disk()
