"""Writing files so that a crash leaves the old version or the new one, never a part."""

import errno
import hashlib
import io
import json
import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Literal

from ofax.common.text import parse_json, read_stored_object
from ofax.errors import OfaxError

RUN_FILE = "run.json"
_room_makers: list[weakref.WeakMethod[Callable[[Path], bool]]] = []


def give_way_to_files(make_room: Callable[[Path], bool]) -> None:
    """While its object lives, any write that finds its disk full calls this method with its path.
    If that has freed some space, the write goes on.
    """
    _room_makers.append(weakref.WeakMethod(make_room, _room_makers.remove))


def _make_room(path: Path) -> bool:
    return any(make(path) for held in list(_room_makers) if (make := held()))


class _PatientFile(io.FileIO):
    def write(self, data: Any, /) -> int:
        while True:
            try:
                return super().write(data)
            except OSError as error:
                full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not (full and _make_room(Path(self.name))):
                    raise


def open_for_writing(path: Path, mode: Literal["w", "a"] = "w") -> BinaryIO:
    """A file for which any cache gives up its space."""
    return io.BufferedWriter(_PatientFile(path, mode))


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once it is whole and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with open_for_writing(partial) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync(path.parent)
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def refuse_to_take_over(folder: Path, mark: str, names: Iterable[str]) -> None:
    """A job may write over these `names` only in a folder of its own, which has the file `mark`."""
    if (folder / mark).exists():
        return
    if taken := next((path for name in names for path in folder.glob(name)), None):
        raise OfaxError(f"{taken} is not ofax's, and would be written over. Choose another --out.")


def user_cache(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ofax", name)


def is_run(folder: Path) -> bool:
    return (folder / RUN_FILE).is_file()


def run_of(model: str) -> Path | None:
    """The run that a --model names, by its own folder or by its model's."""
    return next(filter(is_run, (Path(model), Path(model).parent)), None)


def read_whole_lines(path: Path, offset: int = 0) -> tuple[list[Any], int]:
    """The rows of a growing JSON Lines file after a byte offset, and where they end.

    A crash can tear the last line, and a power cut can leave zeros in place of unsynced ones.
    """
    if not path.exists():
        return [], offset
    with path.open("rb") as file:
        file.seek(offset)
        data = file.read().partition(b"\0")[0]
    whole = data[: data.rfind(b"\n") + 1]
    rows = [parse_json(line.decode(), path) for line in whole.splitlines()]
    return rows, offset + len(whole)


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    with atomic_file(path) as file:
        for row in rows:
            file.write(json.dumps(row, allow_nan=False).encode() + b"\n")


def partial_folder(path: Path) -> Path:
    """Where the folder `path` is put together before `publish_folder` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def _old_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.old")


def publish_folder(path: Path) -> None:
    """Replaces `path` with its partial folder, once all of that is on disk."""
    partial, old = partial_folder(path), _old_folder(path)
    for entry in (*partial.rglob("*"), partial):
        sync(entry)
    if path.exists():
        shutil.rmtree(old, ignore_errors=True)
        path.rename(old)
    partial.rename(path)
    sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """An empty folder that replaces `path` if the block ends well, and vanishes if not."""
    partial = partial_folder(path)
    if _old_folder(path).exists() and not path.exists():  # A crash came between two renames.
        _old_folder(path).rename(path)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish_folder(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def exclusive(lock: Path, refusal: str) -> Iterator[None]:
    """Keeps other processes out, and raises `refusal` if one is in.

    A POSIX record lock ends with its process, is not inherited by forked workers, and holds
    across NFS, so there is never a stale lock to clear.
    """
    import fcntl

    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise OfaxError(refusal) from None
        yield


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our own JSON files."""
    values = read_stored_object(path)
    check_version(values.get("format_version"), newest, path)
    return values


def check_version(found: Any, newest: int, origin: object) -> None:
    """Every stored format carries a version; one from a later release is refused."""
    if not isinstance(found, int) or found < 1:
        raise OfaxError(f"{origin} has no format version, so ofax did not write it.")
    if found > newest:
        raise OfaxError(
            f"{origin} has format version {found}, and this ofax reads up to {newest}. "
            "Upgrade ofax."
        )
