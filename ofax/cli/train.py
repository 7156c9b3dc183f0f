"""Fine-tunes a model on this machine. For several machines, launch trainer/main.py."""

import argparse

from ofax.cli.arguments import count
from trainer.config import TrainConfig
from trainer.flags import add_training_flags, training_config
from trainer.launch import launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=count, default=1, help="Processes, one per GPU. Default: 1."
    )
    add_training_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    config = training_config(arguments)
    config.micro_size(arguments.ranks)

    return launch(arguments.ranks, _train, config)


def _train(config: TrainConfig) -> int:
    from trainer.job import train

    return train(config)
