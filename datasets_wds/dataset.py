"""One split of one task, read by byte offset.

All that is held in memory is the index: 32 bytes per image, whatever the rows contain.
"""

import functools
import hashlib
import io
import os
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ofax.common.cache import DiskCache
from ofax.common.threads import ordered_map
from ofax.errors import OfaxError
from ofax.records import Example
from sharding.manifest import RECORD, Manifest, StoredFile
from sharding.record import checksum, decode_examples, id_hash, untar
from sharding.storage import Storage
from sharding.verify import REMEDY

REMOTE_READS = 16
"""Range requests that a process has in flight."""
_LOCKS = 1024


@functools.cache
def _fetching(_process: int, _number: int) -> threading.Lock:
    """Threads that want one record fetch it once. A forked process gets locks of its own."""
    return threading.Lock()


class ShardDataset:
    def __init__(
        self, storage: Storage, manifest: Manifest, split: str, cache: DiskCache | None = None
    ) -> None:
        if split not in manifest.splits:
            raise OfaxError(
                f"{storage.url(manifest.task)} has no {split} split, only "
                f"{' and '.join(manifest.splits)}. Add its raw file and run `ofax shard` again."
            )
        self.storage, self.task, self.split = storage, manifest.task, manifest.splits[split]
        self.manifest, self.split_name, self._cache = manifest, split, cache
        self.records = self._array(self.split.index).astype(RECORD, copy=False)
        self._ends = np.cumsum(self.records["examples"], dtype=np.int64)
        self.left_out = self._gaps = np.zeros(0, np.int64)
        self.limit: int | None = None

    def keep_first(self, count: int) -> None:
        """Ends the split after `count` examples, if it has more."""
        self.limit = count if count < self.split.examples else None

    def _array(self, file: StoredFile) -> NDArray[Any]:
        name = f"{self.task}/{file.name}"
        data = self.read(name)
        if hashlib.sha256(data).hexdigest() != file.sha256:
            raise OfaxError(f"{self.storage.url(name)} does not match its manifest. {REMEDY}")
        return np.load(io.BytesIO(data), allow_pickle=False)

    def id_hashes(self) -> NDArray[np.uint64]:
        """Of every example, in order, without reading the tars."""
        return self._array(self.split.ids)[: self.limit]

    def places_of(self, ids: Collection[str]) -> NDArray[np.int64]:
        """Where the examples with these ids stand."""
        hashes = np.array([id_hash(example_id) for example_id in ids], np.uint64)
        return np.flatnonzero(np.isin(self.id_hashes(), hashes))

    def places_in(self, records: range) -> slice:
        """Where the examples of neighbouring records stand."""
        return slice(self._ends[records[0] - 1] if records[0] else 0, self._ends[records[-1]])

    def leave_out(self, ids: Collection[str]) -> None:
        """Takes the examples with these ids out of indexing. Streaming still gives them."""
        self.left_out = self.places_of(ids)
        self._gaps = self.left_out - np.arange(len(self.left_out))

    def __len__(self) -> int:
        return (self.limit or self.split.examples) - len(self.left_out)

    def rows_of_each_record(self) -> NDArray[np.int64]:
        """Without those that are left out."""
        return np.diff(self._ends - np.searchsorted(self.left_out, self._ends), prepend=0)

    def record_of(self, index: int) -> int:
        return self._locate(index)[0]

    def _locate(self, index: int) -> tuple[int, int]:
        """An example's record, and its place in it."""
        index += int(np.searchsorted(self._gaps, index, side="right"))
        record = int(np.searchsorted(self._ends, index, side="right"))
        first = int(self._ends[record]) - int(self.records["examples"][record])
        return record, index - first

    def __getitem__(self, index: int) -> Example:
        record, place = self._locate(index)
        return self._fetch(record, slice(place, place + 1))[0]

    def rows_in(self, record: int) -> list[Example]:
        """Also those that are left out."""
        return self._fetch(record, slice(None))

    def pictures_by_record(self) -> Iterator[tuple[bytes, ...]]:
        def read(record: int) -> tuple[bytes, ...]:
            return self._fetch(record, slice(1))[0].pictures

        records = range(len(self.records))
        if self.storage.remote:
            return ordered_map(read, records, REMOTE_READS, REMOTE_READS)
        return map(read, records)

    def shard_name(self, record: int) -> str:
        return f"{self.task}/{self.split.shards[self.records['shard'][record]].name}"

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        try:
            return self.storage.read(name, start, size)
        except FileNotFoundError:
            raise OfaxError(f"{self.storage.url(name)} is missing. {REMEDY}") from None
        except EOFError:
            return b""  # The checksum will tell that it is cut.

    def unpack(
        self, record: int, members: Mapping[str, bytes], part: slice = slice(None)
    ) -> list[Example]:
        """A record's examples, if its members are the ones that were written."""
        if not self._intact(record, members):
            raise OfaxError(
                f"{self.storage.url(self.shard_name(record))} is cut or altered in the record at "
                f"byte {self.records['offset'][record]:,}. {REMEDY}"
            )
        return decode_examples(self.task, members, part)

    def _intact(self, record: int, members: Mapping[str, bytes]) -> bool:
        return "json" in members and checksum(members) == self.records["crc32"][record]

    def _fetch(self, record: int, part: slice) -> list[Example]:
        shard, offset, size, _, _ = self.records[record].item()
        key = f"{self.split.shards[shard].sha256}-{offset}"
        with _fetching(os.getpid(), record % _LOCKS) if self._cache else nullcontext():
            if self._cache and (cached := self._cache.get(key)):
                return self.unpack(record, untar(cached), part)
            fragment = self.read(self.shard_name(record), offset, size)
            examples = self.unpack(record, untar(fragment), part)
            if self._cache:
                self._cache.put(key, fragment)
            return examples
