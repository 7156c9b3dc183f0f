"""Divides a task's labelled rows into folds. Copies of a photo share one, since a model that has
learnt a wrong label on one copy would confirm it on the other.
"""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

from datasets_wds.dataset import ShardDataset
from datasets_wds.sampler import shuffled
from datasets_wds.stream import without_images
from ofax.common.console import progress
from ofax.common.copies import CopyFinder
from ofax.common.images import check_and_shrink
from ofax.common.threads import ordered_map, usable_cores
from ofax.errors import OfaxError
from ofax.records import Example


@dataclass(frozen=True)
class Member:
    """A labelled row, without its pictures."""

    example: Example
    dataset: ShardDataset
    place: int
    photo: str
    fold: int

    @property
    def split(self) -> str:
        return self.dataset.split_name

    @property
    def key(self) -> str:
        return f"{self.split}/{self.example.id}"


def divide(datasets: Mapping[str, ShardDataset], folds: int) -> list[Member]:
    """Each split is shared out evenly. `datasets` has the train split first."""
    photos = _photos(datasets)
    if len(set(photos["train"])) < folds:
        task = datasets["train"].task
        raise OfaxError(f"{task} has fewer training pictures than --folds. Add rows.")
    fold_of: dict[str, int] = {}
    members = []
    for split, dataset in datasets.items():
        new = [photo for photo in dict.fromkeys(photos[split]) if photo not in fold_of]
        fold_of |= {photo: shuffled(n, len(new), split) % folds for n, photo in enumerate(new)}
        for place, example in enumerate(without_images(dataset)):
            if example.answers:
                photo = photos[split][dataset.record_of(place)]
                members.append(Member(example, dataset, place, photo, fold_of[photo]))
    return members


def _photos(datasets: Mapping[str, ShardDataset]) -> dict[str, list[str]]:
    """A name for each record of each split, which is the same where its pictures are copies."""
    digests: dict[str, list[list[bytes]]] = {split: [] for split in datasets}
    seen: dict[bytes, None] = {}
    with closing(CopyFinder()) as finder:
        for split, dataset in datasets.items():
            for thumbnails in _thumbnails(dataset):
                digests[split].append([digest for digest, _ in thumbnails])
                for digest, thumbnail in thumbnails:
                    if digest not in seen:
                        seen[digest] = None
                        finder.add(thumbnail)
        photo_of = dict(zip(seen, finder.photos(), strict=True))
    return {
        split: [
            "+".join(str(photo_of[digest]) for digest in own) or f"{split}/{record}"
            for record, own in enumerate(records)
        ]
        for split, records in digests.items()
    }


def _thumbnails(dataset: ShardDataset) -> Iterator[list[tuple[bytes, bytes]]]:
    """Each record's, with the digests of their files."""

    def of(pictures: tuple[bytes, ...]) -> list[tuple[bytes, bytes]]:
        return [
            (hashlib.sha256(data).digest(), check_and_shrink(data, "A picture")[1].pixels)
            for data in pictures
        ]

    count, threads = len(dataset.records), usable_cores()
    records = progress("finding copies", count, iterable=dataset.pictures_by_record(), leave=False)
    return ordered_map(of, records, threads, ahead=2 * threads)
