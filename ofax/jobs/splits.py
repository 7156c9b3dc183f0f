"""Opening the splits that --data, --task and --split name, or that some results came from."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ofax.errors import OfaxError
from ofax.evaluation.guessing import guessed
from ofax.evaluation.reading import read_results
from ofax.evaluation.reading.boxes import CORNERS, BoxFormats
from ofax.evaluation.rows import Results, Row
from ofax.jobs import Location
from ofax.readers.fields.columns import Remembered, Renames
from ofax.records import SPLITS, Example
from ofax.tasks import task_names

if TYPE_CHECKING:
    from datasets_wds.dataset import ShardDataset


@dataclass(frozen=True)
class Selection:
    """What --data, --task and --split say. Each may be left out."""

    data: Location | None = None
    task: str | None = None
    split: str | None = None

    def open(self, splits: Sequence[str] = SPLITS) -> dict[tuple[str, str], "ShardDataset"]:
        """By task and split: the one that was named, or else those of `splits` that exist."""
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

    def scan(self, wanted: Callable[[Example], bool]) -> Iterator[tuple[str, Example]]:
        """Every split's examples. Only the pictures of those that are wanted are read."""
        from datasets_wds.stream import without_images

        for (_, split), dataset in dataclasses.replace(self, split=None).open().items():
            for place, example in enumerate(without_images(dataset)):
                yield split, dataset[place] if wanted(example) else example

    def examples_of(self, rows: Sequence[Row]) -> Iterator[Example]:
        """With their pictures, of rows that were found in this data."""
        ids = defaultdict(set)
        for row in rows:
            ids[row.task, row.split].add(row.id)
        for key, dataset in self.open().items():
            yield from (dataset[int(place)] for place in dataset.places_of(ids[key]))

    def sharded_with(self) -> Iterator[Remembered]:
        if self.data:
            from sharding.remembered import stored_choices

            storages = {task: dataset.storage for (task, _), dataset in self.open().items()}
            yield from filter(None, map(stored_choices, storages.values(), storages))

    def results(
        self,
        source: Location | Iterable[Any],
        column: Renames | None = None,
        box_formats: BoxFormats = CORNERS,
    ) -> Results:
        """Anyone's results, with the right answers from the data, if that was named."""
        given = Path(source) if isinstance(source, str | os.PathLike) else source
        results = read_results(
            given,
            self.scan if self.data else None,
            self.task,
            self.split,
            column,
            self.sharded_with(),
            box_formats,
        )
        if not self.data:
            return results
        from datasets_wds.stream import training_texts

        datasets = {task: dataset for (task, _), dataset in self.open().items()}
        rows = guessed(
            results.rows, lambda task: training_texts(datasets[task]) if task in datasets else None
        )
        return dataclasses.replace(results, rows=rows, examples=self.examples_of)
