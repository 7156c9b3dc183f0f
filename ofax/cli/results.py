"""What `score` and `compare` share: reading result files, with the shards to look answers up in."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from ofax.cli.arguments import add_json, add_scoring
from ofax.cli.splits import examples_among
from ofax.common.console import log
from ofax.records import SPLITS

if TYPE_CHECKING:
    from ofax.evaluation.results import Results


def add_result_options(parser: argparse.ArgumentParser, formats: tuple[str, ...]) -> None:
    add = parser.add_argument
    add("--data", help="Shards with the right answers, for a file that lacks them.")
    add("--task", help="Look only in this task of --data.")
    add("--split", choices=SPLITS, help="Look only in this split. Default: the one with the ids.")
    add("--format", choices=formats, default="text", help="Of the tables. Default: text.")
    add_scoring(parser)
    add_json(parser)


def load_results(path: Path, arguments: argparse.Namespace) -> "Results":
    from ofax.evaluation.results import read_results

    results = read_results(
        path, (lambda ids: examples_among(arguments, ids)) if arguments.data else None
    )
    if results.absent:
        log.warning(
            f"{path} lacks {len(results.absent):,} of the data's rows, such as "
            f"{results.absent[0]}. Only those that it holds are scored."
        )
    return results
