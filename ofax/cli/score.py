"""Scores saved predictions, ours or another program's, without a model."""

import argparse

from ofax.cli.arguments import add_formats, keywords, print_result
from ofax.cli.flags import add_flags
from ofax.evaluation.reporting.formats import FORMATS
from ofax.evaluation.reporting.scores import render_scores
from ofax.jobs.score import score
from ofax.jobs.settings import Rescoring


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", help="A file, an evaluation's folder, or a table that `predict` wrote."
    )
    add_flags(parser, Rescoring)
    add_formats(parser, FORMATS)


def run(arguments: argparse.Namespace) -> None:
    scores = score(**keywords(arguments))
    print_result(arguments, scores, lambda: render_scores(scores, arguments.format))
