"""Writes a model for others to use, with a model card: its base, data, scores and exact prompt."""

import argparse

from ofax.cli.arguments import keywords
from ofax.cli.flags import add_flags
from ofax.common.console import show
from ofax.jobs.settings import Exporting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="A run, or anything else that --model takes."
    )
    add_flags(parser, Exporting, without=["model"])


def run(arguments: argparse.Namespace) -> None:
    from ofax.jobs.export import export

    show(f"Wrote {export(**keywords(arguments))}. Its README.md says how to use it.")
