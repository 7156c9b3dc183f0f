"""Bytes that can be made again, kept in one folder for any number of processes.

    FOLDER/ofax-cache/CACHEDIR.TAG      says that ofax made this, and so may delete in it
    FOLDER/ofax-cache/GROUP-KEY.KIND    a CRC-32 of its name and content, and then the entry
    FOLDER/ofax-cache/bytes-used        the sum of their sizes, or more

Training and evaluation make whole passes over their data. A cache that dropped its oldest entry
for each new one would then drop every entry before its next use. So a full cache keeps what it
has, and a pass hits in proportion to what fits. It drops only entries that look abandoned.
"""

import hashlib
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock

from ofax.common.console import log
from ofax.common.files import give_way_to_files
from ofax.errors import OfaxError

Kind = Literal["record", "features"]

_OWN_FOLDER = "ofax-cache"
_TAG = "CACHEDIR.TAG"
_TAG_TEXT = b"Signature: 8a477f597d28d172789f06886806bc55\n# Made by ofax. Backups may skip it.\n"
_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{32}\.(record|features)|[0-9a-f]{32}\.unfinished")
_LEDGER, _LOCK = "bytes-used", "lock"
_LOCK_SECONDS = 60
_ABANDONED_SECONDS = 7 * 24 * 3600
_USUAL_BYTES = 20 << 30, 500 << 30
"""The features of all of VQA-X take 60 GiB for a 7B model."""
_MARGIN_BYTES = 1 << 30
"""What stays free on the disk for logs and other small files, or a twentieth of a small disk."""


class _Entry(NamedTuple):
    last_used: float
    size: int
    path: Path


def _checksum(path: Path, data: bytes) -> bytes:
    return zlib.crc32(data, zlib.crc32(path.name.encode())).to_bytes(4)


def _short(name: str | bytes, length: int) -> str:
    return hashlib.sha256(name if isinstance(name, bytes) else name.encode()).hexdigest()[:length]


class DiskCache:
    """No failure here is the caller's: what cannot be read is a miss, and what cannot be written
    is not kept.
    """

    def __init__(self, folder: Path, gigabytes: float | None, kind: Kind, group: str) -> None:
        """`group` names all that the entries depend on, apart from their keys."""
        self.folder = folder / _OWN_FOLDER
        self._capacity = _usual_capacity(folder) if gigabytes is None else int(gigabytes * 2**30)
        self._prefix = f"{_short(group, 16)}-"
        self._suffix = f".{kind}"
        self._opened = time.time()
        self.is_storing = True
        self._emptied = False
        if self.folder.exists() and not _is_marked(self.folder):
            raise OfaxError(f"ofax did not make {self.folder}. Choose another --cache-dir.")
        give_way_to_files(self.make_room)

    def _path(self, key: str | bytes) -> Path:
        return self.folder / f"{self._prefix}{_short(key, 32)}{self._suffix}"

    def has(self, key: str | bytes) -> bool:
        return os.access(self._path(key), os.R_OK)

    def get(self, key: str | bytes) -> bytes | None:
        self.keep_margin()
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum, data = stored[:4], stored[4:]
        intact = bool(data) and checksum == _checksum(path, data)
        with suppress(OSError):  # The folder may be another user's.
            if intact:
                os.utime(path)
            else:
                path.unlink()
        return data if intact else None

    def put(self, key: str | bytes, data: bytes) -> None:
        self.put_all({key: data})

    def put_all(self, entries: Mapping[Any, bytes]) -> None:
        """As many as fit. They take the lock, which all ranks share, only once."""
        stored = {self._path(key): data for key, data in entries.items()}
        stored = {path: _checksum(path, data) + data for path, data in stored.items()}
        waiting = {
            self.folder / f"{uuid.uuid4().hex}.unfinished": path
            for path, data in stored.items()
            if len(data) <= self._capacity
        }
        if not (self.is_storing and waiting):
            return
        try:
            self._make_folder()
            sizes = {unfinished: len(stored[path]) for unfinished, path in waiting.items()}
            if self._spare_bytes() < sum(sizes.values()):
                self._stop_storing("has filled its disk")
                return
            for unfinished in self._reserve(sizes):
                with unfinished.open("r+b") as file:
                    file.write(stored[waiting[unfinished]])
                unfinished.replace(waiting[unfinished])
        except OSError as error:
            self._stop_storing(f"cannot be written ({error.strerror or error})")
            for unfinished in waiting:
                with suppress(OSError):
                    unfinished.unlink()

    def _make_folder(self) -> None:
        """It gets its name with the tag in it, so that no other process finds it unmarked."""
        if self.folder.exists():
            return
        new = self.folder.with_name(f".{uuid.uuid4().hex}.partial")
        new.mkdir(parents=True)
        try:
            (new / _TAG).write_bytes(_TAG_TEXT)
            with suppress(OSError):  # Another process has just made it.
                new.rename(self.folder)
        finally:
            shutil.rmtree(new, ignore_errors=True)

    def make_room(self, path: Path) -> bool:
        """Gives up half of the entries for a file that has filled their disk. Says if it did."""
        with suppress(OSError):
            if path.stat().st_dev == self.folder.stat().st_dev and (entries := self._entries()):
                self._stop_storing("gives way to other files, as its disk is full")
                _remove(entries, sum(entry.size for entry in entries) // 2 + 1)
                return True
        return False

    def keep_margin(self) -> None:
        """Gives up entries if other files have eaten into the disk's margin."""
        with suppress(OSError):
            spare = self._spare_bytes()
            if spare < 0 and not self._emptied:
                self._emptied = not _remove(self._entries(), -spare)

    def _spare_bytes(self) -> int:
        disk = shutil.disk_usage(self.folder)
        return disk.free - min(_MARGIN_BYTES, disk.total // 20)

    def _reserve(self, sizes: Mapping[Path, int]) -> list[Path]:
        """Those that fit. They are counted before they are written, so a crash only overcounts."""
        fitting = []
        with FileLock(self.folder / _LOCK, timeout=_LOCK_SECONDS):
            used = _bytes_used(self.folder, if_unknown=self._capacity)
            if used + sum(sizes.values()) > self._capacity:
                used = self._tidy(sum(sizes.values()))
            for path, size in sizes.items():
                if used + size <= self._capacity:
                    used += size
                    fitting.append(path)
            (self.folder / _LEDGER).write_text(str(used))
            for path in fitting:  # At its full size, so that another process's count includes it.
                with path.open("wb") as file:
                    file.truncate(sizes[path])
        if len(fitting) < len(sizes):
            self._stop_storing("is full, at --cache-gb")
        return fitting

    def _tidy(self, coming: int) -> int:
        """Drops abandoned entries, and any that exceed the capacity. Returns the bytes left."""
        entries = self._entries()
        used = sum(entry.size for entry in entries)
        if used + coming > self._capacity:
            spare = max(coming, self._capacity // 10)  # So that the next entries need no search.
            used -= _remove(entries, used + spare - self._capacity, self._is_abandoned)
        if used > self._capacity:
            used -= _remove(self._entries(), used - self._capacity)
        return used

    def _is_abandoned(self, entry: _Entry) -> bool:
        """Another group's that no job has used since this one began, or any that is a week old."""
        rival = entry.path.suffix == self._suffix and not entry.path.name.startswith(self._prefix)
        return entry.last_used < self._opened - (0 if rival else _ABANDONED_SECONDS)

    def _entries(self) -> list[_Entry]:
        """The one that was used longest ago comes first."""
        entries = []
        for path in _files(self.folder):
            with suppress(FileNotFoundError):  # Another process has just removed it.
                status = path.stat()
                entries.append(_Entry(status.st_mtime, status.st_size, path))
        return sorted(entries)

    def _stop_storing(self, reason: str) -> None:
        if self.is_storing:
            log.warning(f"The cache {self.folder} {reason}. That costs only speed.")
        self.is_storing = False


def _bytes_used(folder: Path, *, if_unknown: int) -> int:
    ledger = folder / _LEDGER
    noted = ledger.read_bytes() if ledger.exists() else b""
    return int(noted) if noted.isdigit() else if_unknown


def _usual_capacity(folder: Path) -> int:
    """Half of what its disk would have free without it, within limits."""
    least, most = _USUAL_BYTES
    with suppress(OSError):
        existing = next(place for place in (folder, *folder.absolute().parents) if place.exists())
        room = shutil.disk_usage(existing).free + _bytes_used(folder / _OWN_FOLDER, if_unknown=0)
        return min(max(room // 2, least), most)
    return least


def _is_marked(folder: Path) -> bool:
    with suppress(OSError):
        return (folder / _TAG).read_bytes() == _TAG_TEXT
    return False


def _files(folder: Path) -> list[Path]:
    paths = folder.iterdir() if _is_marked(folder) else ()
    return [path for path in paths if _ENTRY.fullmatch(path.name)]


def _remove(
    entries: list[_Entry], wanted: int, allowed: Callable[[_Entry], bool] = lambda _: True
) -> int:
    """Removes entries in their order until `wanted` bytes are gone. Returns the bytes removed."""
    removed = 0
    for entry in filter(allowed, entries):
        if removed >= wanted:
            break
        entry.path.unlink(missing_ok=True)
        removed += entry.size
    return removed


def delete_cache(folder: Path) -> None:
    own = folder / _OWN_FOLDER
    if not _is_marked(own):
        return
    with suppress(OSError):
        for path in (*_files(own), own / _LEDGER, own / _LOCK):
            path.unlink(missing_ok=True)
        if [path.name for path in own.iterdir()] == [_TAG]:
            shutil.rmtree(own)
            folder.rmdir()
