"""What `score` and `compare` share: reading result files, with the shards to look answers up in."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ofax.cli.arguments import add_json, add_scoring
from ofax.console import log
from ofax.records import SPLITS, Example
from ofax.tasks import task_names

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
            f"{results.absent[0]}. "
            "Only those that it holds are scored."
        )
    return results


def examples_among(arguments: argparse.Namespace, ids: set[str]) -> Iterator[Example]:
    """Each task's whole split that holds some of `ids`."""
    from datasets_wds.dataset import ShardDataset
    from datasets_wds.stream import stream
    from sharding.manifest import read_manifests
    from sharding.storage import Storage

    storage = Storage(arguments.data)
    manifests = read_manifests(storage, task_names(arguments.task) if arguments.task else None)
    for manifest in manifests.values():
        for split in [arguments.split] if arguments.split else ["test", "val", "train"]:
            if split in manifest.splits:
                dataset = ShardDataset(storage, manifest, split)
                if len(dataset.places_of(ids)):
                    yield from stream(dataset)
                    break
