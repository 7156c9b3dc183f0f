"""Opening the splits that --data, --task and --split name, or that some results came from."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from ofax.errors import OfaxError
from ofax.records import SPLITS, Example
from ofax.tasks import task_names

if TYPE_CHECKING:
    from datasets_wds.dataset import ShardDataset

Splits = dict[tuple[str, str], "ShardDataset"]
"""By task and split."""


def open_splits(arguments: argparse.Namespace, splits: Sequence[str]) -> Splits:
    from datasets_wds.dataset import ShardDataset
    from sharding.manifest import read_manifests
    from sharding.storage import Storage

    storage = Storage(arguments.data)
    manifests = read_manifests(storage, task_names(arguments.task) if arguments.task else None)
    found = {
        (task, split): ShardDataset(storage, manifest, split)
        for task, manifest in manifests.items()
        for split in splits
        if split in manifest.splits
    }
    if not found:
        raise OfaxError(
            f"{arguments.data} has no {' or '.join(splits)} split. Give another --split."
        )
    return found


def splits_among(arguments: argparse.Namespace, pictures: Mapping[str, str | None]) -> Splits:
    """Each task's split that some rows are from, given their ids and any names of their pictures.

    Ids may start again in each split, so the pictures decide first, and then the number of ids.
    """
    from ofax.evaluation.predictions import picture_name

    datasets = open_splits(arguments, [arguments.split] if arguments.split else SPLITS)
    ids, names = set(pictures), set(pictures.values())
    places = {key: dataset.places_of(ids) for key, dataset in datasets.items()}

    def fit(key: tuple[str, str]) -> tuple[bool, int]:
        some = (datasets[key][int(at)] for at in places[key][:8])
        return any(picture_name(example) in names for example in some), len(places[key])

    chosen: Splits = {}
    for task in dict.fromkeys(task for task, _ in datasets):
        best = [key for key in datasets if key[0] == task and len(places[key])]
        if len(best) > 1:
            fits = {key: fit(key) for key in best}
            best = [key for key in best if fits[key] == max(fits.values())]
        if len(best) > 1:
            alike = " and ".join(split for _, split in best)
            raise OfaxError(f"The ids fit the {alike} splits of {task} alike. Give --split.")
        chosen |= {key: datasets[key] for key in best}
    return chosen


def examples_among(
    arguments: argparse.Namespace, pictures: Mapping[str, str | None]
) -> Iterator[Example]:
    from datasets_wds.stream import stream

    for dataset in splits_among(arguments, pictures).values():
        yield from stream(dataset)
