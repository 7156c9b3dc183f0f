"""Fine-tunes a model on this machine. For several machines, launch trainer/main.py."""

import argparse

from ofax.cli.arguments import count
from trainer import command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=count, default=1, help="Processes, one per GPU. Default: 1."
    )
    command.add_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    return command.run(arguments, arguments.ranks)
