"""Raw files, or rows in memory, to shards."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ofax.common.console import log, owns_process, table
from ofax.errors import OfaxError
from ofax.jobs import Location, job
from ofax.readers.fields.columns import Renames
from ofax.readers.tables import as_sources
from ofax.records import SPLITS
from ofax.tasks import task_names
from sharding.reading import Reading


@dataclass(frozen=True)
class Shards(os.PathLike[str]):
    """A folder of shards. It serves wherever a path does."""

    folder: Path
    examples: dict[str, dict[str, int]]
    """By task and split, as is `images`."""
    images: dict[str, dict[str, int]]
    dropped: dict[str, dict[str, int]]
    """The rows that were left out, by task and reason."""
    readings: dict[str, Reading] = field(default_factory=dict)
    """How each task's source was read."""

    def describe(self) -> str:
        lines = []
        for task, examples in self.examples.items():
            kept, dropped = sum(examples.values()), sum(self.dropped[task].values())
            lines.append(
                f"{task}: {kept + dropped:,} rows read, {kept:,} kept, {dropped:,} dropped"
            )
            lines += [f"  dropped {n:,} {reason}" for reason, n in self.dropped[task].items()]
            sizes = [[f"  {s}", f"{n:,}", f"{self.images[task][s]:,}"] for s, n in examples.items()]
            lines += [table(["", "examples", "images"], sizes), str(self.readings[task])]
        return "\n".join(lines)

    def __fspath__(self) -> str:
        return str(self.folder)


@job
def shard(
    *,
    task: str,
    source: Location | Iterable[Any],
    out: Location,
    images: Location | Iterable[Location] | None = None,
    column: Renames | None = None,
    optional_pictures: bool = False,
    split: str | None = None,
    skip_bad: bool = False,
    workers: int | None = None,
    shard_mb: int = 256,
) -> Shards:
    """Checks every row and picture, and writes the shards.

    `source` is one or more paths, a DataFrame, a Hugging Face dataset, or dictionaries.
    """
    from sharding.storage import is_remote
    from sharding.writer import shard_task

    if is_remote(os.fspath(out)):
        raise OfaxError("Shards are written to a local folder. Copy that to the store afterwards.")
    if split not in (None, *SPLITS):
        raise OfaxError(f"There is no split {split!r}. Choose from {', '.join(SPLITS)}.")
    tasks, sources = task_names(task), as_sources(source)
    shards = Shards(Path(out).expanduser(), {}, {}, {})
    for name in tasks:
        own = [
            s / name if len(tasks) > 1 and isinstance(s, Path) and (s / name).is_dir() else s
            for s in sources
        ]
        summary = shard_task(
            name,
            own,
            shards.folder,
            split=split,
            skip_bad=skip_bad,
            images=as_sources(images),
            columns=column,
            optional_pictures=optional_pictures,
            workers=workers,
            shard_bytes=shard_mb << 20,
        )
        splits = summary.manifest.splits
        shards.examples[name] = {key: each.examples for key, each in splits.items()}
        shards.images[name] = {key: each.images for key, each in splits.items()}
        shards.dropped[name] = dict(summary.dropped)
        shards.readings[name] = summary.reading
    if not owns_process():  # The command prints it as its result.
        log.info(shards.describe())
    return shards
