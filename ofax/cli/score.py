"""Scores saved predictions, ours or another program's, without a model."""

import argparse
from pathlib import Path

from ofax.cli.arguments import scoring
from ofax.cli.results import add_result_options, load_results
from ofax.common.console import print_json
from ofax.evaluation.tables import FORMATS, render_scores


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", type=Path, metavar="PREDICTIONS", help="A file, or an evaluation's folder."
    )
    add_result_options(parser, FORMATS)


def run(arguments: argparse.Namespace) -> None:
    from ofax.evaluation.score import score

    results = load_results(arguments.predictions, arguments)
    scores = score(results.rows, scoring(arguments), results.withheld)
    if arguments.data:
        scores["rows_absent"] = len(results.absent)
    if arguments.json:
        print_json(scores)
    else:
        print(render_scores(scores, arguments.format), end="")
