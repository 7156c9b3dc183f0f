"""Turns a dataset's raw files into WebDataset shards, in OUT/TASK."""

import argparse
from pathlib import Path

from ofax.cli.arguments import count
from ofax.console import table
from ofax.errors import OfaxError
from ofax.tasks import task_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", required=True, help="vqax, esnlive, vcr, or combined for all three.")
    add(
        "--source", required=True, type=Path, help="The raw files. For combined, a folder per task."
    )
    add(
        "--images",
        action="append",
        default=[],
        type=Path,
        help="A folder or zip of images; may be repeated. Default: within --source.",
    )
    add("--out", required=True, help="The folder for the shards, which is training's --data.")
    add("--workers", type=count, help="Threads. Default: one per core, up to 16.")
    add("--shard-mb", type=count, default=256, help="The size at which a tar ends. Default: 256.")


def run(arguments: argparse.Namespace) -> None:
    from sharding.storage import is_remote
    from sharding.writer import shard_task

    if is_remote(arguments.out):
        raise OfaxError("Shards are written to a local folder. Copy that to the store afterwards.")
    tasks = task_names(arguments.task)
    sources = {
        task: arguments.source / task if len(tasks) > 1 else arguments.source for task in tasks
    }
    if len(tasks) > 1 and (absent := [str(path) for path in sources.values() if not path.is_dir()]):
        raise OfaxError(
            f"For combined, --source needs a folder per task. Missing: {', '.join(absent)}"
        )
    for task, source in sources.items():
        summary = shard_task(
            task,
            source,
            Path(arguments.out),
            images=arguments.images,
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
