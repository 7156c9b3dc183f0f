"""Runs a model over a split, and writes predictions.jsonl, scores.json and report.html. The same
command resumes after an interruption.
"""

import argparse

from ofax.cli.arguments import add_json, keywords, print_result
from ofax.cli.flags import add_flags
from ofax.evaluation.reporting.scores import render_scores
from ofax.jobs.evaluate import evaluate
from ofax.jobs.settings import Evaluating


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Evaluating)
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    scores = evaluate(**keywords(arguments))
    if scores:  # Under a launcher, only the first rank has them.
        ending = f"The report is {arguments.out}/report.html"
        print_result(arguments, scores, lambda: f"{render_scores(scores)}\n{ending}")
