"""Turns a dataset's raw files into WebDataset shards, in OUT/TASK."""

import argparse
import sys
from pathlib import Path

from ofax.cli.arguments import add_columns, count
from ofax.common.console import table
from ofax.errors import OfaxError
from ofax.records import SPLITS
from ofax.tasks import TASKS, task_names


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
    add("--out", required=True, help="The folder for the shards, which is training's --data.")
    add("--workers", type=count, help="Threads. Default: one per core, up to 16.")
    add("--shard-mb", type=count, default=256, help="The size at which a tar ends. Default: 256.")


def _import_webdataset_lightly() -> None:
    """It imports torch if it can, which costs seconds and half a gigabyte. Writing needs none."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import webdataset  # noqa: F401
        finally:
            del sys.modules["torch"]


def run(arguments: argparse.Namespace) -> None:
    from sharding.storage import is_remote
    from sharding.writer import shard_task

    if is_remote(arguments.out):
        raise OfaxError("Shards are written to a local folder. Copy that to the store afterwards.")
    tasks = task_names(arguments.task)
    _import_webdataset_lightly()
    for task in tasks:
        source = [
            path / task if len(tasks) > 1 and (path / task).is_dir() else path
            for path in arguments.source
        ]
        summary = shard_task(
            task,
            source,
            Path(arguments.out),
            split=arguments.split,
            skip_bad=arguments.skip_bad,
            images=arguments.images,
            columns=dict(arguments.column),
            workers=arguments.workers,
            shard_bytes=arguments.shard_mb << 20,
        )
        splits = summary.manifest.splits
        kept, dropped = sum(split.examples for split in splits.values()), summary.dropped.total()
        print(f"{task}: {kept + dropped:,} rows read, {kept:,} kept, {dropped:,} dropped")
        for reason, number in summary.dropped.items():
            print(f"  dropped {number:,} {reason}")
        rows = [[f"  {name}", f"{s.examples:,}", f"{s.images:,}"] for name, s in splits.items()]
        print(table(["", "examples", "images"], rows), flush=True)
