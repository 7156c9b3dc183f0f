"""Runs a model over a split, and writes predictions.jsonl, scores.json and report.html. The same
command resumes after an interruption.
"""

import argparse
from pathlib import Path

from ofax.cli.arguments import (
    add_caching,
    add_decisions,
    add_decoding,
    add_json,
    add_model,
    add_scoring,
    count,
    keywords,
)
from ofax.common.console import print_json
from ofax.jobs.evaluate import evaluate
from ofax.records import SPLITS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", required=True, help="The --out of `ofax shard`, or its address.")
    add("--task", required=True, help="One task, several as in vqax,mine, or combined.")
    add("--split", required=True, choices=SPLITS, help="Which rows.")
    add("--out", required=True, type=Path, metavar="DIR", help="The folder for the results.")
    add("--limit", type=count, metavar="N", help="Only each task's first N rows, for a quick look.")
    add("--ranks", type=count, help="Processes, one per GPU. Default: 1.")
    add("--batch-size", type=count, help="Examples per pass. Default: 16, or on a GPU what fits.")
    add_model(parser)
    add_decoding(parser, without=["min_confidence"])
    add_caching(parser)
    add_scoring(parser)
    add_decisions(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.evaluation.tables import render_scores

    scores = evaluate(**keywords(arguments))
    if scores and arguments.json:  # Under a launcher, only the first rank has them.
        print_json(scores)
    elif scores:
        print(f"{render_scores(scores)}\nThe report is {arguments.out / 'report.html'}")
