"""Writes one split: its tars, and the index by which training reads them."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ofax.common.console import progress
from ofax.common.files import sha256
from ofax.common.threads import ordered_map
from ofax.errors import OfaxError
from sharding.arrays import growing_array
from sharding.manifest import RECORD, Split, StoredFile
from sharding.pictures import digest_of, file_names
from sharding.record import Record, checksum, encode_examples, id_hash, picture_members
from sharding.storage import Storage

SHARD_BYTES = 256 << 20
SHARD_EXAMPLES = 10_000
_RECORD_CHARACTERS = 16_000

Read = Callable[[str], bytes]
"""Gives a picture's bytes, by its name."""


def _in_parts(record: Record) -> Iterator[Record]:
    """Reading one row costs its whole record, so a picture with very many rows is stored again."""
    limit = max(_RECORD_CHARACTERS, record.picture.size // 4)
    start = size = 0
    for stop, stored in enumerate(record.stored, 1):
        size += len(stored)
        if size >= limit or stop == len(record.stored):
            part = slice(start, stop)
            yield Record(
                record.picture, record.ids[part], record.examples[part], record.stored[part]
            )
            start = stop
            size = 0


def _fill_shards(records: Iterable[Record], shard_bytes: int) -> Iterator[list[Record]]:
    group: list[Record] = []
    size = examples = 0
    for record in records:
        group.append(record)
        size += record.picture.size
        examples += len(record.examples)
        if size >= shard_bytes or examples >= SHARD_EXAMPLES:
            yield group
            group, size, examples = [], 0, 0
    if group:
        yield group


class _Shard(NamedTuple):
    number: int
    first_key: int
    records: list[Record]


def write_split(
    folder: Path,
    task: str,
    name: str,
    records: Iterable[Record],
    read: Read,
    workers: int,
    shard_bytes: int = SHARD_BYTES,
) -> Split | None:
    content = hashlib.sha256()
    images = examples = 0

    def counted() -> Iterator[Record]:
        nonlocal images
        for record in records:
            content.update(record.picture.sha256.encode() + encode_examples(record.examples))
            images += 1
            yield from _in_parts(record)

    groups = _fill_shards(counted(), shard_bytes)
    if (first := next(groups, None)) is None:
        return None
    shards = []
    index_path, ids_path = folder / f"{name}.index.npy", folder / f"{name}.ids.npy"

    def numbered(add_ids: Callable[[Any], object]) -> Iterator[_Shard]:
        first_key = 0
        for number, group in enumerate(itertools.chain([first], groups)):
            add_ids([id_hash(example_id) for record in group for example_id in record.ids])
            yield _Shard(number, first_key, group)
            first_key += len(group)

    def write(shard: _Shard) -> tuple[StoredFile, NDArray[np.void]]:
        path = folder / f"{name}-{shard.number:06d}.tar"
        rows = _write_tar(path, shard.number, shard.first_key, shard.records, read)
        return _describe(path), rows

    with (
        growing_array(index_path, RECORD) as add_rows,
        growing_array(ids_path, np.dtype("<u8")) as add_ids,
        progress(f"{task}: writing {name}", unit=" images") as bar,
    ):
        for shard, rows in ordered_map(write, numbered(add_ids), workers, ahead=workers):
            shards.append(shard)
            add_rows(rows)
            examples += int(rows["examples"].sum())
            bar.update(len(rows))
    return Split(
        examples=examples,
        images=images,
        fingerprint=content.hexdigest(),
        index=_describe(index_path),
        ids=_describe(ids_path),
        shards=tuple(shards),
    )


def copy_split(storage: Storage, task: str, split: Split, folder: Path) -> None:
    """Byte for byte, so that its fingerprint stays."""
    for file in (split.index, split.ids, *split.shards):
        system, path = storage.locate(f"{task}/{file.name}")
        system.get_file(path, str(folder / file.name))


def _write_tar(
    path: Path, number: int, first_key: int, records: list[Record], read: Read
) -> NDArray[np.void]:
    import webdataset  # It imports torch, which a run that fails its checks never needs.

    rows = []
    with path.open("wb") as file, webdataset.TarWriter(file, encoder=False, mtime=0) as tar:
        for key, record in enumerate(records, first_key):
            picture = record.picture
            files = list(map(read, file_names(picture.name)))
            if digest_of(picture.name, files) != picture.sha256:
                raise OfaxError(f"{picture.name} changed while sharding. Run this again.")
            members = picture_members(picture.extension.split("+") if files else [], files)
            members["json"] = encode_examples(record.stored)
            start = tar.tarstream.offset
            tar.write({"__key__": f"{key:09d}", **members})
            size = tar.tarstream.offset - start
            rows.append((number, start, size, checksum(members), len(record.examples)))
    return np.array(rows, dtype=RECORD)


def _describe(path: Path) -> StoredFile:
    return StoredFile(name=path.name, bytes=path.stat().st_size, sha256=sha256(path))
