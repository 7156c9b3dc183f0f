"""Raw files, or rows in memory, to shards."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.errors import OfaxError
from ofax.jobs import Location, job
from ofax.records import SPLITS
from ofax.tasks import task_names


@dataclass(frozen=True)
class Shards(os.PathLike[str]):
    """A folder of shards. It serves wherever a path does."""

    folder: Path
    examples: dict[str, dict[str, int]]
    """By task and split, as is `images`."""
    images: dict[str, dict[str, int]]
    dropped: dict[str, dict[str, int]]
    """The rows that were left out, by task and reason."""

    def __fspath__(self) -> str:
        return str(self.folder)


def as_sources(given: Location | Iterable[Any] | None) -> list[Any]:
    """One path, several paths, or one table in memory."""
    if given is None:
        return []
    several = isinstance(given, list | tuple)
    items: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if all(isinstance(item, str | os.PathLike) for item in items):
        return [Path(item).expanduser() for item in items]
    return [items if several else given]


@job()
def shard(
    *,
    task: str,
    source: Location | Iterable[Any],
    out: Location,
    images: Location | Iterable[Location] | None = None,
    column: Mapping[str, str] | None = None,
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
            workers=workers,
            shard_bytes=shard_mb << 20,
        )
        splits = summary.manifest.splits
        shards.examples[name] = {key: each.examples for key, each in splits.items()}
        shards.images[name] = {key: each.images for key, each in splits.items()}
        shards.dropped[name] = dict(summary.dropped)
    return shards
