"""Registers a run's model in MLflow, with its scores and its data's fingerprint."""

import argparse
from pathlib import Path

from ofax.cli.arguments import keywords
from ofax.common.console import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="The --out of a training run.")
    parser.add_argument("--name", required=True, help="The registered model's name.")
    parser.add_argument("--alias", help="Also name this version models:/NAME@ALIAS.")
    parser.add_argument(
        "--if-better",
        action="store_true",
        help="Move the alias only if this model beats its holder, on this run's val rows.",
    )
    parser.add_argument(
        "--data", help="The shards to score the alias's holder on. Default: the run's own."
    )


def run(arguments: argparse.Namespace) -> None:
    from ofax.jobs.register import register

    show(register(**keywords(arguments)).describe())
