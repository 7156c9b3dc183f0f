"""Raw files, or rows in memory, to shards."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from ofax.common.console import log, owns_process, table
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError
from ofax.jobs import as_flags, job
from ofax.jobs.settings import Sharding
from ofax.keywords import ShardingKeywords
from ofax.readers.fields.columns import TO_TRAIN
from ofax.readers.tables import as_sources
from ofax.tasks import task_names
from sharding.growth import Growth
from sharding.reading import Reading
from sharding.settling import Decisions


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
            reading = self.readings[task]
            dropped = sum(self.dropped[task].values())
            outcome = _describe_growth(reading.growth, sum(examples.values()))
            lines.append(f"{task}: {reading.rows_read:,} rows read, {outcome}, {dropped:,} dropped")
            lines += [f"  dropped {n:,} {reason}" for reason, n in self.dropped[task].items()]
            lines += _remarks(reading.growth) if reading.growth else []
            sizes = [[f"  {s}", f"{n:,}", f"{self.images[task][s]:,}"] for s, n in examples.items()]
            lines += [table(["", "examples", "images"], sizes), str(reading)]
        return "\n".join(lines)

    def __fspath__(self) -> str:
        return str(self.folder)


def _describe_growth(growth: Growth | None, rows: int) -> str:
    if growth is None:
        return f"{rows:,} kept"
    unchanged = f", {growth.unchanged:,} were there already" if growth.unchanged else ""
    return f"{growth.added:,} added, {growth.replaced:,} replaced an earlier row{unchanged}"


def _remarks(growth: Growth) -> list[str]:
    counts = {
        "row(s) have a new answer, and lost the old one's reason": growth.reasons_removed,
        "row(s) keep a reason that a person wrote. The model's, which the review accepted, is left "
        "out with any boxes for its words": growth.reasons_kept,
        "row(s) changed their split. Earlier models have seen them": growth.moved,
        "row(s) about val or test pictures are left out, since their reviewer saw the model's "
        "answer first. Have someone else review them, with --data and another --out": (
            growth.not_blind
        ),
        "val or test label(s) changed": growth.held_out_changed,
    }
    return [f"  {count:,} {remark}" for remark, count in counts.items() if count]


@job
@shows_keywords(Sharding)
def shard(**keywords: Unpack[ShardingKeywords]) -> Shards:
    """Checks every row and picture, and writes the shards.

    `source` may also be a DataFrame, a Hugging Face dataset, or dictionaries.
    """
    from sharding.storage import is_remote
    from sharding.writer import shard_task

    settings = Sharding.parse(as_flags(keywords))
    if is_remote(settings.out):
        raise OfaxError("Shards are written to a local folder. Copy that to the store afterwards.")
    tasks = task_names(settings.task)
    sources = as_sources(settings.source)
    shards = Shards(Path(settings.out).expanduser(), {}, {}, {})
    for name in tasks:
        own = [
            s / name if len(tasks) > 1 and isinstance(s, Path) and (s / name).is_dir() else s
            for s in sources
        ]
        summary = shard_task(
            name,
            own,
            shards.folder,
            split=settings.split,
            skip_bad=settings.skip_bad,
            images=as_sources(settings.images),
            reader=settings.reader(TO_TRAIN, settings.box_format),
            decisions=Decisions(settings.add, settings.let_go, settings.conflicts),
            workers=settings.workers,
            shard_bytes=settings.shard_mb << 20,
        )
        splits = summary.manifest.splits
        shards.examples[name] = {key: each.examples for key, each in splits.items()}
        shards.images[name] = {key: each.images for key, each in splits.items()}
        shards.dropped[name] = dict(summary.dropped)
        shards.readings[name] = summary.reading
    if not owns_process():  # The command prints it as its result.
        log.info(shards.describe())
    return shards
