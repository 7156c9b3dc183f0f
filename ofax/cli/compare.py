"""Scores two systems on the same rows, and gives the second's lead, with intervals."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_result_options, keywords
from ofax.common.console import log, print_json
from ofax.evaluation.tables import RENDERERS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", type=Path, nargs=2, metavar="PREDICTIONS", help="Two files or folders."
    )
    add_result_options(parser, tuple(RENDERERS))


def run(arguments: argparse.Namespace) -> None:
    from ofax.evaluation.compare import render_comparison
    from ofax.jobs.score import compare

    result = compare(*arguments.predictions, **keywords(arguments, "predictions"))
    if arguments.json:
        for warning in result["warnings"]:
            log.warning(warning)
        print_json(result)
    else:
        print(render_comparison(result, arguments.format), end="")
