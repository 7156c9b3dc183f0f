"""Sets named systems side by side, each as the mean and standard deviation over its seeds."""

import argparse

from ofax.cli.arguments import add_result_options, columns, keywords
from ofax.common.console import print_json
from ofax.errors import OfaxError
from ofax.evaluation.formats import FORMATS
from ofax.evaluation.protocols import VIEWS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "systems",
        nargs="+",
        metavar="NAME=PREDICTIONS[,PREDICTIONS...]",
        help="A system's name, and for each of its runs a file, an evaluation or a tested run.",
    )
    parser.add_argument(
        "--view", choices=VIEWS, default="filtered", help="Which explanations. Default: filtered."
    )
    add_result_options(parser, FORMATS)


def run(arguments: argparse.Namespace) -> None:
    from ofax.evaluation.systems import render_systems
    from ofax.jobs.score import table

    systems: dict[str, list[str]] = {}
    for text in arguments.systems:
        name, _, listed = text.partition("=")
        paths = [path.strip() for path in listed.split(",") if path.strip()]
        if not (name.strip() and paths):
            raise OfaxError(f"{text!r} is not NAME=PREDICTIONS. Write it as base=runs/a,runs/b.")
        systems.setdefault(name.strip(), []).extend(paths)
    summary = table(
        systems, **keywords(arguments, "systems", "view", "column"), column=columns(arguments)
    )
    if arguments.json:
        print_json(summary)
    else:
        print(render_systems(summary, arguments.format, arguments.view), end="")
