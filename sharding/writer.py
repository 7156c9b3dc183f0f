"""Raw files to WebDataset tars, in three passes: read the rows, check the images, write.

Nothing is written until every row and image has passed, and the task's folder appears only
when it is whole.
"""

import hashlib
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ofax.console import progress
from ofax.errors import OfaxError, abridge
from ofax.files import atomic_folder, exclusive, sha256, write_json
from ofax.images import check_image
from ofax.readers import READERS
from ofax.readers.assets import Assets
from ofax.readers.rows import Dropped, Row
from ofax.records import SPLITS
from ofax.threads import ordered_map
from sharding.manifest import MANIFEST, RECORD, Manifest, Split, StoredFile, combine
from sharding.record import checksum, encode_examples
from sharding.spool import Picture, Record, Spool

SHARD_BYTES = 256 << 20
SHARD_EXAMPLES = 10_000


@dataclass(frozen=True)
class Summary:
    manifest: Manifest
    dropped: Counter[str]
    """How many rows were left out, for each reason."""


def shard_task(
    task: str,
    source: Path,
    out: Path,
    *,
    images: Sequence[Path] = (),
    workers: int | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Summary:
    """Writes `out/<task>/`, replacing the task's earlier shards."""
    if not source.exists():
        raise OfaxError(f"There is no {source}. Give --source the dataset's folder.")
    folder = out / task
    _refuse_foreign_files(folder)
    workers = workers or min(len(os.sched_getaffinity(0)), 16)
    assets = Assets(images or [source if source.is_dir() else source.parent])
    busy = f"Another job is writing {folder}. Wait for it, or choose another --out."
    with exclusive(out / f".{task}.lock", busy), atomic_folder(folder) as partial:
        try:
            with closing(Spool(partial / "rows.sqlite")) as spool:
                dropped = _read_rows(task, READERS[task](source, assets), spool)
                _check_images(task, spool, assets, workers)
                splits = {}
                for name in SPLITS:
                    groups = _fill_shards(spool.records(name), shard_bytes)
                    if split := _write_split(partial, task, name, groups, assets, workers):
                        splits[name] = split
        except sqlite3.OperationalError as error:
            raise OfaxError(f"Cannot write in {out}: {error}. Free some space.") from None
        if not splits:
            raise OfaxError(f"The files in {source} hold no usable rows. Fetch them again.")
        content = combine({name: split.fingerprint for name, split in splits.items()})
        manifest = Manifest(task=task, fingerprint=content, splits=splits)
        write_json(partial / MANIFEST, manifest.model_dump())
    return Summary(manifest, dropped)


def _refuse_foreign_files(folder: Path) -> None:
    ours = (MANIFEST, *(f"{split}{tail}" for split in SPLITS for tail in ("-*.tar", ".index.npy")))
    foreign = [path.name for path in folder.glob("*") if not any(map(path.match, ours))]
    if foreign:
        raise OfaxError(
            f"Sharding would replace {folder}, which holds other files than shards. "
            f"Choose another --out.{abridge(sorted(foreign), 3)}"
        )


def _read_rows(task: str, rows: Iterable[Row | Dropped], spool: Spool) -> Counter[str]:
    dropped: Counter[str] = Counter()
    with progress(f"{task}: reading", unit=" rows") as bar:
        for row in rows:
            if isinstance(row, Dropped):
                dropped[row.reason] += 1
            elif not spool.add(row):
                dropped["exact repeats of an earlier row"] += 1
            bar.update()
    return dropped


def _check_images(task: str, spool: Spool, assets: Assets, workers: int) -> None:
    def check(named: tuple[str, str]) -> Picture | str:
        name, origin = named
        try:
            data = assets.read(name)
            digest = hashlib.sha256(data).hexdigest()
            return Picture(name, digest, check_image(data, name), len(data))
        except OfaxError as error:
            return f"{origin}: {error}"

    problems = []
    with progress(f"{task}: checking", spool.count_images(), unit=" images") as bar:
        for result in ordered_map(check, spool.named_images(), workers, ahead=8 * workers):
            if isinstance(result, str):
                problems.append(result)
            else:
                spool.add_pictures([result])
            bar.update()
    if problems:
        raise OfaxError(
            f"{len(problems):,} of the {task} images cannot be used, so nothing was written:"
            f"{abridge(problems, 20)}\nThey were sought in {', '.join(map(str, assets.roots))}. "
            "Restore them, or name their folder or zip with --images."
        )


def _fill_shards(records: Iterable[Record], shard_bytes: int) -> Iterator[list[Record]]:
    group: list[Record] = []
    size = examples = 0
    for record in records:
        group.append(record)
        size += record.picture.bytes
        examples += len(record.examples)
        if size >= shard_bytes or examples >= SHARD_EXAMPLES:
            yield group
            group, size, examples = [], 0, 0
    if group:
        yield group


def _write_split(
    folder: Path, task: str, name: str, groups: Iterable[list[Record]], assets: Assets, workers: int
) -> Split | None:
    content = hashlib.sha256()

    def numbered() -> Iterator[tuple[int, int, list[Record]]]:
        first_key = 0
        for number, group in enumerate(groups):
            for record in group:
                content.update(record.picture.sha256.encode() + encode_examples(record.examples))
            yield number, first_key, group
            first_key += len(group)

    def write(job: tuple[int, int, list[Record]]) -> tuple[StoredFile, NDArray[np.void]]:
        path = folder / f"{name}-{job[0]:06d}.tar"
        rows = _write_tar(path, *job, assets)
        return _describe(path), rows

    shards, indexes = [], []
    with progress(f"{task}: writing {name}", unit=" images") as bar:
        for shard, rows in ordered_map(write, numbered(), workers, ahead=workers):
            shards.append(shard)
            indexes.append(rows)
            bar.update(len(rows))
    if not shards:
        return None
    index, index_path = np.concatenate(indexes), folder / f"{name}.index.npy"
    np.save(index_path, index, allow_pickle=False)
    return Split(
        examples=int(index["examples"].sum()),
        images=len(index),
        fingerprint=content.hexdigest(),
        index=_describe(index_path),
        shards=tuple(shards),
    )


def _write_tar(
    path: Path, number: int, first_key: int, records: list[Record], assets: Assets
) -> NDArray[np.void]:
    import webdataset  # It imports torch, which a run that fails its checks never needs.

    rows = []
    with path.open("wb") as file, webdataset.TarWriter(file, encoder=False, mtime=0) as tar:
        for key, record in enumerate(records, first_key):
            image = assets.read(record.picture.name)
            if hashlib.sha256(image).hexdigest() != record.picture.sha256:
                raise OfaxError(f"{record.picture.name} changed while sharding. Run this again.")
            members = {record.picture.extension: image, "json": encode_examples(record.examples)}
            start = tar.tarstream.offset
            tar.write({"__key__": f"{key:09d}", **members})
            size = tar.tarstream.offset - start
            rows.append((number, start, size, checksum(members), len(record.examples)))
    return np.array(rows, dtype=RECORD)


def _describe(path: Path) -> StoredFile:
    return StoredFile(name=path.name, bytes=path.stat().st_size, sha256=sha256(path))
