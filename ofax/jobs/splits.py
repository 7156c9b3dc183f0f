"""Opening the splits that --data, --task and --split name, or that some results came from."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.evaluation.predictions import Row, picture_name
from ofax.jobs import Location
from ofax.readers.fields.columns import Renames
from ofax.records import SPLITS, Example
from ofax.tasks import task_names

if TYPE_CHECKING:
    from datasets_wds.dataset import ShardDataset
    from ofax.evaluation.results import Results

Splits = dict[tuple[str, str], "ShardDataset"]
"""By task and split."""


@dataclass(frozen=True)
class Selection:
    """What --data, --task and --split say. Each may be left out."""

    data: Location | None = None
    task: str | None = None
    split: str | None = None
    column: Renames | None = None
    """Of a table of results."""

    def open(self, splits: Sequence[str] = SPLITS) -> Splits:
        """The split that was named, or else those of `splits` that exist."""
        from datasets_wds.dataset import ShardDataset
        from sharding.manifest import read_manifests
        from sharding.storage import Storage

        storage = Storage(os.fspath(self.data or ""))
        splits = [self.split] if self.split else splits
        manifests = read_manifests(storage, task_names(self.task) if self.task else None)
        found = {
            (task, split): ShardDataset(storage, manifest, split)
            for task, manifest in manifests.items()
            for split in splits
            if split in manifest.splits
        }
        if not found:
            raise OfaxError(
                f"{storage.root} has no {' or '.join(splits)} split. Give another --split."
            )
        return found

    def holding(self, pictures: Mapping[str, str | None]) -> Splits:
        """Each task's split that some rows are from, given their ids and their pictures' names.

        Ids may start again in each split, so the pictures decide first, then the number of ids.
        """
        datasets, ids, names = self.open(), set(pictures), set(pictures.values())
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

    def examples(self, pictures: Mapping[str, str | None]) -> Iterator[Example]:
        from datasets_wds.stream import stream

        for dataset in self.holding(pictures).values():
            yield from stream(dataset)

    def examples_of(self, rows: Sequence[Row]) -> Iterator[Example]:
        """For metrics that look at the pictures. Without --data there are none."""
        if not self.data:
            return
        pictures = {row.id: row.image for row in rows}
        for _, example in self.search(lambda example: example.id in pictures):
            if pictures[example.id] in (None, picture_name(example)):  # Ids may start again.
                yield example

    def search(self, wanted: Callable[[Example], bool]) -> Iterator[tuple[str, Example]]:
        """In every split. Only the pictures of the examples that are wanted are read."""
        from datasets_wds.stream import without_images

        for (_, split), dataset in dataclasses.replace(self, split=None).open().items():
            for place, example in enumerate(without_images(dataset)):
                if wanted(example):
                    yield split, dataset[place]

    def results(self, source: Location | Iterable[Any]) -> "Results":
        """Anyone's results, with the right answers from the data where they lack them."""
        from ofax.evaluation.results import read_results

        given = Path(source) if isinstance(source, str | os.PathLike) else source
        results = read_results(given, self if self.data else None, self.task, self.column)
        if results.absent:
            log.warning(
                f"{given if isinstance(given, Path) else 'The table'} lacks "
                f"{len(results.absent):,} of the data's rows, such as {results.absent[0]}. Only "
                "those that it holds are scored."
            )
        return results
