"""Writes a model for others to use, with a model card: its base, data, scores and exact prompt."""

import argparse
from pathlib import Path

from ofax.cli.arguments import add_opening_options, keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="A run, or anything else that --model takes.")
    add("--out", required=True, type=Path, metavar="FOLDER", help="A new or empty folder.")
    add("--dtype", choices=("fp32", "bf16"), help="Of the weights. Default: fp32.")
    add("--adapter", action="store_true", help="Only the LoRA adapters, as PEFT opens them.")
    add_opening_options(parser)


def run(arguments: argparse.Namespace) -> None:
    from ofax.jobs.export import export

    print(f"Wrote {export(**keywords(arguments))}. Its README.md says how to use it.")
