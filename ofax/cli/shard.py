"""Turns a dataset's raw files into WebDataset shards, in OUT/TASK."""

import argparse
import sys
from pathlib import Path
from typing import get_args

from ofax.cli.arguments import add_columns, add_model_columns, columns, count, keywords
from ofax.common.imports import import_without
from ofax.jobs.shard import shard
from ofax.records import SPLITS
from ofax.tasks import TASKS
from sharding.agreement import Conflicts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--task",
        required=True,
        help=f"{', '.join(TASKS)}, combined, or a name for a table of your own.",
    )
    add(
        "--source",
        required=True,
        action="append",
        type=Path,
        help="A raw file or folder; may be repeated. For combined, a folder per task. For a "
        "table of your own, also a Hugging Face dataset's id.",
    )
    add("--split", choices=SPLITS, help="Put every row in this split, whatever its file is called.")
    add(
        "--skip-bad",
        action="store_true",
        help="Leave out, and list, rows whose image is missing or damaged.",
    )
    add(
        "--images",
        action="append",
        default=[],
        type=Path,
        help="A folder or zip of images; may be repeated. Default: within --source.",
    )
    add_columns(parser)
    add_model_columns(parser)
    add(
        "--add",
        action="store_true",
        help="Keep the task's rows, and add these. A row with a known id, or that asks the same as "
        "an earlier one, replaces it.",
    )
    add("--replace", action="store_true", help="The task's earlier rows may go.")
    add(
        "--conflicts",
        choices=get_args(Conflicts),
        help="Which to keep, of rows that ask the same and have different answers.",
    )
    add("--out", required=True, help="The folder for the shards, which is training's --data.")
    add("--workers", type=count, help="Threads. Default: one per core, up to 16.")
    add("--shard-mb", type=count, help="The size at which a tar ends. Default: 256.")


def run(arguments: argparse.Namespace) -> None:
    if "torch" not in sys.modules:  # It costs seconds and half a gigabyte, and writing needs none.
        import_without("webdataset", "torch")
    print(shard(**keywords(arguments, "column"), column=columns(arguments)).describe())
