"""Shows what a folder of shards holds, and checks that every file is there at its full size."""

import argparse

from ofax.cli.arguments import add_json
from ofax.common.console import print_json, show, table
from ofax.tasks import task_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="The --out of `ofax shard`, or its address.")
    parser.add_argument("--task", help="Only these tasks. Default: all.")
    parser.add_argument("--verify", action="store_true", help="Also check every byte.")
    add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from sharding.manifest import fingerprint, read_manifests
    from sharding.storage import Storage
    from sharding.verify import verify

    storage = Storage(arguments.data)
    manifests = read_manifests(storage, task_names(arguments.task) if arguments.task else None)
    verify(storage, manifests, contents=arguments.verify)
    tasks = {
        task: {
            name: {
                "examples": split.examples,
                "images": split.images,
                "shards": len(split.shards),
                "bytes": sum(shard.bytes for shard in split.shards),
            }
            for name, split in manifest.splits.items()
        }
        for task, manifest in manifests.items()
    }
    if arguments.json:
        print_json({"tasks": tasks, "fingerprint": fingerprint(manifests)})
        return
    rows = [
        [task, name, *(f"{number:,}" for number in split.values())]
        for task, splits in tasks.items()
        for name, split in splits.items()
    ]
    show(table(["task", "split", "examples", "images", "shards", "bytes"], rows, labels=2))
    show(f"fingerprint {fingerprint(manifests)}")
    if arguments.verify:
        show("Every checksum matches.")
