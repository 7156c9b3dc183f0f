"""Scores saved predictions, ours or another program's, without a model."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_decisions, add_result_options, columns, keywords
from ofax.common.console import print_json
from ofax.evaluation.formats import FORMATS
from ofax.evaluation.tables import render_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions",
        type=Path,
        metavar="PREDICTIONS",
        help="A file, an evaluation's folder, or a table that `predict` wrote.",
    )
    add_result_options(parser, FORMATS)
    add_decisions(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.jobs.score import score

    scores = score(**keywords(arguments, "column"), column=columns(arguments))
    if arguments.json:
        print_json(scores)
    else:
        print(render_scores(scores, arguments.format), end="")
