"""Sets named systems side by side, each as the mean and standard deviation over its seeds."""

import argparse

from ofax.cli.arguments import add_formats, keywords, print_result
from ofax.cli.flags import add_flags
from ofax.errors import OfaxError
from ofax.evaluation.reporting.formats import FORMATS
from ofax.evaluation.reporting.systems import render_systems
from ofax.jobs.score import table
from ofax.jobs.settings import Comparing
from ofax.results import VIEWS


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
    add_flags(parser, Comparing)
    add_formats(parser, FORMATS)


def run(arguments: argparse.Namespace) -> None:
    systems: dict[str, list[str]] = {}
    for text in arguments.systems:
        name, _, listed = text.partition("=")
        paths = [path.strip() for path in listed.split(",") if path.strip()]
        if not (name.strip() and paths):
            raise OfaxError(f"{text!r} is not NAME=PREDICTIONS. Write it as base=runs/a,runs/b.")
        systems.setdefault(name.strip(), []).extend(paths)
    summary = table(systems, **keywords(arguments, "systems", "view"))
    print_result(
        arguments, summary, lambda: render_systems(summary, arguments.format, arguments.view)
    )
