"""Serves a page on which a person corrects a model's answers, or doubtful labels."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_address
from ofax.cli.flags import add_flags, given_settings
from ofax.common.console import show
from ofax.jobs.settings import Correcting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rows",
        type=Path,
        metavar="ROWS",
        help="A table that `predict` wrote, or the --out of `audit labels`.",
    )
    add_flags(parser, Correcting)
    add_address(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.common.web import address_of, listen
    from ofax.jobs.review import open_review
    from ofax.review.serve import serve

    settings = Correcting.parse(given_settings(arguments, Correcting))
    with (
        open_review(arguments.rows, settings) as (desk, out),
        listen(arguments.host, arguments.port) as listener,
    ):
        address = address_of(listener, arguments.host)
        show(f"{len(desk.waiting()):,} rows await review, on {address}")
        show(f"Each decision is saved in {out}, for `ofax shard --add` to take as --source.")
        serve(desk, listener)
