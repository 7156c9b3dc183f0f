"""Scores two systems on the same rows, and gives the second's lead, with intervals."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_result_options, columns, keywords
from ofax.common.console import log, print_json
from ofax.evaluation.formats import RENDERERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions",
        nargs=2,
        metavar="PREDICTIONS[,PREDICTIONS...]",
        help="Two systems: for each of their seeds a file, an evaluation or a tested run.",
    )
    add_result_options(parser, tuple(RENDERERS))


def run(arguments: argparse.Namespace) -> None:
    from ofax.evaluation.compare import render_comparison
    from ofax.jobs.score import compare

    first, second = (
        text if Path(text).exists() else list(filter(None, text.split(",")))
        for text in arguments.predictions
    )
    result = compare(
        first, second, **keywords(arguments, "predictions", "column"), column=columns(arguments)
    )
    if arguments.json:
        for warning in result["warnings"] + result["notes"]:
            log.warning(warning)
        print_json(result)
    else:
        print(render_comparison(result, arguments.format), end="")
