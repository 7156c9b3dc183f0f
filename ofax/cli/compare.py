"""Scores two systems on the same rows, and gives the second's lead, with intervals."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_formats, keywords, print_result
from ofax.cli.flags import add_flags
from ofax.common.console import log
from ofax.evaluation.reporting.comparison import render_comparison
from ofax.evaluation.reporting.formats import RENDERERS
from ofax.jobs.score import compare
from ofax.jobs.settings import Comparing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions",
        nargs=2,
        metavar="PREDICTIONS[,PREDICTIONS...]",
        help="Two systems: for each of their seeds a file, an evaluation or a tested run.",
    )
    add_flags(parser, Comparing)
    add_formats(parser, RENDERERS)


def run(arguments: argparse.Namespace) -> None:
    first, second = (
        text if Path(text).exists() else list(filter(None, text.split(",")))
        for text in arguments.predictions
    )
    result = compare(first, second, **keywords(arguments, "predictions"))
    if arguments.json:
        for warning in result["warnings"] + result["notes"]:
            log.warning(warning)
    print_result(arguments, result, lambda: render_comparison(result, arguments.format))
