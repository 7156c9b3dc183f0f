"""What `score` and `compare` share: reading result files, with the shards to look answers up in."""

import argparse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ofax.cli.arguments import add_json, add_scoring
from ofax.console import log
from ofax.errors import OfaxError
from ofax.records import SPLITS, Example
from ofax.tasks import task_names

if TYPE_CHECKING:
    from datasets_wds.dataset import ShardDataset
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


def examples_among(
    arguments: argparse.Namespace, pictures: Mapping[str, str | None]
) -> Iterator[Example]:
    from datasets_wds.stream import stream

    for dataset in splits_among(arguments, pictures).values():
        yield from stream(dataset)


def splits_among(
    arguments: argparse.Namespace, pictures: Mapping[str, str | None]
) -> dict[tuple[str, str], "ShardDataset"]:
    """Each task's split that some rows are from, given their ids and any names of their pictures.

    Ids may start again in each split, so the pictures decide first, and then the number of ids.
    """
    from datasets_wds.dataset import ShardDataset
    from ofax.evaluation.predictions import picture_name
    from sharding.manifest import read_manifests
    from sharding.storage import Storage

    storage, ids, names = Storage(arguments.data), set(pictures), set(pictures.values())

    def fit(dataset: ShardDataset) -> tuple[bool, int]:
        places = dataset.places_of(ids)
        return any(picture_name(dataset[int(at)]) in names for at in places[:8]), len(places)

    chosen: dict[tuple[str, str], ShardDataset] = {}
    manifests = read_manifests(storage, task_names(arguments.task) if arguments.task else None)
    for task, manifest in manifests.items():
        splits = [split for split in manifest.splits if arguments.split in (None, split)]
        datasets = {split: ShardDataset(storage, manifest, split) for split in splits}
        fits = {split: fit(dataset) for split, dataset in datasets.items()}
        best = [split for split in splits if fits[split][1] and fits[split] == max(fits.values())]
        if len(best) > 1:
            raise OfaxError(
                f"The ids fit the {' and '.join(best)} splits of {task} alike. Give --split."
            )
        chosen |= {(task, split): datasets[split] for split in best}
    return chosen
