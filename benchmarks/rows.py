"""The real rows that the benchmarks run on."""

import argparse
import os
from pathlib import Path

from ofax.errors import OfaxError
from ofax.tasks import COMBINED
from sharding.writer import shard_task


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--source",
        type=Path,
        default=os.environ.get("RAW"),
        help="Raw files, a folder per task. Default: $RAW.",
    )


def shard_source(arguments: argparse.Namespace, scratch: Path) -> Path:
    if not (arguments.source and arguments.source.is_dir()):
        raise OfaxError("Give --source a folder with the raw files of vqax, esnlive and vcr.")
    for task in COMBINED:
        shard_task(task, arguments.source / task, scratch / "shards")
    return scratch / "shards"
