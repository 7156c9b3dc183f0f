"""Raw files to WebDataset tars, in three passes: read the rows, check the images, write.

Nothing is written until every row and image has passed, and the task's folder appears only
when it is whole.
"""

import hashlib
import itertools
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ofax.common.console import log, progress
from ofax.common.files import atomic_folder, exclusive, sha256, write_json, write_text
from ofax.common.images import check_image
from ofax.common.text import format_table
from ofax.common.threads import ordered_map, usable_cores
from ofax.errors import OfaxError, abridge
from ofax.readers import read_task
from ofax.readers.assets import Assets
from ofax.readers.own.hugging_face import is_hub_id
from ofax.readers.rows import Dropped, Row
from ofax.records import SPLITS
from ofax.tasks import TASKS
from sharding.arrays import growing_array
from sharding.manifest import MANIFEST, RECORD, Manifest, Split, StoredFile, combine
from sharding.record import checksum, encode_examples, id_hash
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
    source: Path | Sequence[Any],
    out: Path,
    *,
    split: str | None = None,
    skip_bad: bool = False,
    images: Sequence[Path] = (),
    columns: Mapping[str, str] | None = None,
    workers: int | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Summary:
    """Writes `out/<task>/`, replacing the task's earlier shards."""
    sources = [source] if isinstance(source, Path) else source
    paths = [s for s in sources if isinstance(s, Path) and (task in TASKS or not is_hub_id(s))]
    if absent := [path for path in paths if not path.exists()]:
        raise OfaxError(f"There is no {absent[0]}. Give --source the dataset's folder or file.")
    folder = out / task
    _refuse_foreign_files(folder)
    workers = workers or min(usable_cores(), 16)
    roots = [path if path.is_dir() else path.parent for path in paths]
    assets = Assets(images or roots or [Path()], scratch=out)
    busy = f"Another job is writing {folder}. Wait for it, or choose another --out."
    with exclusive(out / f".{task}.lock", busy), atomic_folder(folder) as partial:
        try:
            with closing(Spool(partial / "rows.sqlite")) as spool:
                dropped = _read_rows(task, read_task(task, sources, assets, split, columns), spool)
                problems = _check_images(task, spool, assets, workers)
                dropped += _report_bad(
                    spool, problems, out / f"{task}-bad-images.csv", skip_bad, assets
                )
                spool.divide_unsplit()
                if spool.drop_unusable_aliases():
                    log.warning(
                        "question_id does not tell the rows apart, so their ids are hashes."
                    )
                splits = {}
                for name in SPLITS:
                    groups = _fill_shards(spool.records(name), shard_bytes)
                    if written := _write_split(partial, task, name, groups, assets, workers):
                        splits[name] = written
        except sqlite3.OperationalError as error:
            raise OfaxError(f"Cannot write in {out}: {error}. Free some space.") from None
        if not splits:
            raise OfaxError(f"The source holds no usable {task} rows.{abridge(list(dropped))}")
        if lost := [s for s in SPLITS if s not in splits and (folder / f"{s}.index.npy").exists()]:
            log.warning(
                f"{folder} no longer has {' or '.join(lost)}. To keep several splits, give all "
                "their files in one command."
            )
        content = combine({name: each.fingerprint for name, each in splits.items()})
        manifest = Manifest(task=task, fingerprint=content, splits=splits)
        write_json(partial / MANIFEST, manifest.model_dump())
    return Summary(manifest, dropped)


def _refuse_foreign_files(folder: Path) -> None:
    ours = (MANIFEST, *(f"{split}{tail}" for split in SPLITS for tail in ("-*.tar", ".*.npy")))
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
            elif reason := spool.add(row):
                dropped[reason] += 1
            bar.update()
    return dropped


def _check_images(task: str, spool: Spool, assets: Assets, workers: int) -> dict[str, str]:
    """What is wrong with each image that cannot be used."""

    def check(name: str) -> Picture | tuple[str, str]:
        try:
            data = assets.read(name)
            digest = hashlib.sha256(data).hexdigest()
            return Picture(name, digest, check_image(data, name), len(data))
        except OfaxError as error:
            return name, str(error)

    problems = []
    with progress(f"{task}: checking", spool.count_images(), unit=" images") as bar:
        for result in ordered_map(check, spool.image_names(), workers, ahead=8 * workers):
            if isinstance(result, Picture):
                spool.add_picture(result)
            else:
                problems.append(result)
            bar.update()
    return dict(problems)


def _report_bad(
    spool: Spool, problems: dict[str, str], path: Path, skip: bool, assets: Assets
) -> Counter[str]:
    if not problems:
        path.unlink(missing_ok=True)
        return Counter()
    rows = [
        (row_id, origin, image, problems[image])
        for row_id, image, origin in spool.without_pictures()
    ]
    write_text(path, format_table(["id", "row", "image", "problem"], rows))
    if skip:
        log.warning(
            f"Leaving out {len(rows):,} rows whose image cannot be used. {path} lists them."
        )
        return Counter({"rows whose image is missing or undecodable": len(rows)})
    first_rows = {image: f"{origin}: {problem}" for _, origin, image, problem in reversed(rows)}
    raise OfaxError(
        f"{len(problems):,} images cannot be used, so no shards were written. {path} lists every "
        "row."
        f"{abridge(sorted(first_rows.values()), 20)}\nThey were sought in "
        f"{', '.join(map(str, assets.roots))}. "
        "Restore them, name their folder or zip with --images, or go on without with --skip-bad."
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
    folder: Path, task: str, name: str, groups: Iterator[list[Record]], assets: Assets, workers: int
) -> Split | None:
    if (first := next(groups, None)) is None:
        return None
    content, shards, images, examples = hashlib.sha256(), [], 0, 0
    index_path, ids_path = folder / f"{name}.index.npy", folder / f"{name}.ids.npy"

    def numbered() -> Iterator[tuple[int, int, list[Record]]]:
        first_key = 0
        for number, group in enumerate(itertools.chain([first], groups)):
            for record in group:
                content.update(record.picture.sha256.encode() + encode_examples(record.examples))
            add_ids([id_hash(example_id) for record in group for example_id in record.ids])
            yield number, first_key, group
            first_key += len(group)

    def write(job: tuple[int, int, list[Record]]) -> tuple[StoredFile, NDArray[np.void]]:
        path = folder / f"{name}-{job[0]:06d}.tar"
        rows = _write_tar(path, *job, assets)
        return _describe(path), rows

    with (
        growing_array(index_path, RECORD) as add_rows,
        growing_array(ids_path, np.dtype("<u8")) as add_ids,
        progress(f"{task}: writing {name}", unit=" images") as bar,
    ):
        for shard, rows in ordered_map(write, numbered(), workers, ahead=workers):
            shards.append(shard)
            add_rows(rows)
            images, examples = images + len(rows), examples + int(rows["examples"].sum())
            bar.update(len(rows))
    return Split(
        examples=examples,
        images=images,
        fingerprint=content.hexdigest(),
        index=_describe(index_path),
        ids=_describe(ids_path),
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
            members = {record.picture.extension: image, "json": encode_examples(record.stored)}
            start = tar.tarstream.offset
            tar.write({"__key__": f"{key:09d}", **members})
            size = tar.tarstream.offset - start
            rows.append((number, start, size, checksum(members), len(record.examples)))
    return np.array(rows, dtype=RECORD)


def _describe(path: Path) -> StoredFile:
    return StoredFile(name=path.name, bytes=path.stat().st_size, sha256=sha256(path))
