"""Finds the files that rows name (images, and VCR's box files) in folders and zips."""

import functools
import hashlib
import os
import re
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import unquote

from ofax.common.console import log
from ofax.common.text import plain
from ofax.errors import OfaxError
from ofax.readers.names import NameIndex, Place

MAX_BYTES = 256 << 20
INLINE = "the inline image"
NO_PICTURE = ""


def _as_meant(name: str) -> str:
    """Some programs write UTF-8 names into a zip without saying so, and they come out as CP437."""
    with suppress(UnicodeError):
        name = name.encode("cp437").decode()
    return plain(name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):  # A link that leads to itself.
        return entry.is_dir()
    return False


@contextmanager
def _warning_if_unlisted(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        log.warning(f"Cannot list {folder} ({error.strerror}), so no image is found there.")


class Assets:
    """Every file under some roots, looked up by the end of its path.

    So `movie/frame.jpg` is found however deep it is nested, and a name leads outside the roots
    only if the caller has allowed that one.
    """

    def __init__(self, roots: Sequence[Path], scratch: Path | None = None) -> None:
        """Images that rows hold inline wait in the folder `scratch`."""
        self.roots, self._scratch = roots, scratch
        self._kept: dict[str, tuple[int, int]] = {}
        self._allowed: dict[str, Path] = {}
        self._index: NameIndex | None = None
        self._lock = threading.Lock()
        self._archives: dict[str, zipfile.ZipFile] = {}
        if absent := [root for root in roots if not root.exists()]:
            raise OfaxError(f"There is no folder or zip {absent[0]}. Check the path.")

    @property
    def _names(self) -> NameIndex:
        """Listing the roots waits until a name has to be sought."""
        with self._lock:
            if self._index is None:
                places = (
                    place
                    for root in self.roots
                    for place in (self._zip(str(root)) if root.is_file() else self._folder(root))
                )
                self._index = NameIndex((_as_meant(place[2]), place) for place in places)
            return self._index

    def allow(self, name: str, path: Path) -> None:
        """Has `name` stand for that very file, wherever it lies."""
        self._allowed[name] = path

    def allow_if_near_a_root(self, name: str, *, unless: str) -> bool:
        """Finds `name` in a root or one folder below, without the index, which is slow for a file
        name that thousands share. A root that has the file `unless` itself is left to that.
        """
        if ".." in PurePosixPath(name).parts or PurePosixPath(name).is_absolute():
            return False
        if any(os.path.isfile(root / unless) for root in self.roots):  # noqa: PTH113
            return False
        found = next((f / name for f in self._near_roots if os.path.isfile(f / name)), None)  # noqa: PTH113
        if found:
            self.allow(name, found)
        return found is not None

    @functools.cached_property
    def _near_roots(self) -> list[Path]:
        return [
            *self.roots,
            *(path for root in self.roots for path in sorted(root.glob("*/"))[:16]),
        ]

    def _folder(self, root: Path) -> Iterator[Place]:
        """Not os.walk, which would hold all of a folder's names at once."""
        seen, waiting = set(), [str(root.absolute())]
        while waiting:
            folder, subfolders = waiting.pop(), []
            with _warning_if_unlisted(folder), os.scandir(folder) as entries:
                for entry in entries:
                    if _is_folder(entry):
                        subfolders.append(entry.path)
                    elif entry.name.lower().endswith(".zip") and zipfile.is_zipfile(entry.path):
                        yield from self._zip(entry.path)
                    else:
                        yield folder, "", entry.name
            if (real := os.path.realpath(folder)) not in seen:  # Links can form a loop.
                seen.add(real)
                waiting += sorted(subfolders, reverse=True)

    def _zip(self, path: str) -> Iterator[Place]:
        try:
            archive = self._archives[path] = zipfile.ZipFile(path)
        except zipfile.BadZipFile:
            raise OfaxError(f"{path} is not a folder or a whole zip. Fetch it again.") from None
        for member in archive.namelist():
            folder, _, name = member.rpartition("/")
            yield folder, path, name

    @functools.cached_property
    def _store(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._scratch)

    def keep(self, data: bytes) -> str:
        """Sets an inline image aside on disk, and gives the name under which to `read` it."""
        name = f"{INLINE} {hashlib.sha256(data).hexdigest()[:24]}"
        if name not in self._kept:
            self._kept[name] = (self._store.tell(), self._store.write(data))
            self._store.flush()
        return name

    def read(self, name: str) -> bytes:
        """The file's bytes. Several files may have that name if their bytes are the same."""
        if name in self._kept:
            return os.pread(self._store.fileno(), self._kept[name][1], self._kept[name][0])
        if name in self._allowed:
            return self._read(str(self._allowed[name]), "")
        if name == NO_PICTURE:
            raise OfaxError("The row has no picture. If it needs none, give --optional-pictures.")
        if re.match("https?://", name):
            raise OfaxError(
                f"{name:.200} is an address. Download the pictures, and name the files."
            )
        wanted = PurePosixPath(name.replace("\\", "/"))
        if self._lies_in_the_root(wanted):
            return self._read(str(self.roots[0] / wanted), "")
        copies = {
            self._read(str(PurePosixPath(folder, spelling)), archive): archive or folder
            for folder, archive, spelling in self._best_places(wanted)
        }
        if not copies and unquote(name) != name:
            return self.read(unquote(name))
        if not copies:
            alike = (other for other, _ in self._names.with_stem(wanted.stem))
            near = next((other for other in alike if not other.endswith(".json")), wanted.name)
            hint = f" Is it {near}?" if near != wanted.name else ""
            raise OfaxError(f"{name:.300} is missing.{hint}")
        if len(copies) > 1:
            raise OfaxError(f"{name} differs between {' and '.join(copies.values())}. Keep one.")
        return next(iter(copies))

    def _lies_in_the_root(self, wanted: PurePosixPath) -> bool:
        inside = len(self.roots) == 1 and not wanted.is_absolute() and ".." not in wanted.parts
        return inside and os.path.isfile(self.roots[0] / wanted)  # noqa: PTH113

    def _best_places(self, wanted: PurePosixPath) -> list[Place]:
        """Those whose path ends as `wanted` does, and of them any at just that path from a root.

        A path from another folder or computer need only agree in the name of the file's folder.
        """
        places = {
            place: _as_meant(f"/{place[0]}/{place[2]}") for place in self._names.places(wanted.name)
        }
        ending = [place for place, path in places.items() if path.endswith(f"/{wanted}")]
        if not ending and re.match(r"/|\.\./|[A-Za-z]:/", str(wanted)) and len(wanted.parts) > 2:
            return self._best_places(PurePosixPath(wanted.parent.name, wanted.name))
        if len(ending) < 2 or len(self.roots) > 1:
            return ending
        exact = plain(f"/{self.roots[0].absolute()}/{wanted}")
        return [place for place in ending if places[place] == exact] or ending

    def _read(self, path: str, archive: str) -> bytes:
        try:
            if archive:
                with self._lock, self._archives[archive].open(path) as member:
                    data = member.read(MAX_BYTES + 1)
            else:
                with Path(path).open("rb") as file:
                    data = file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES) + 1)
        except (OSError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise OfaxError(f"{path} cannot be read ({error}). Fetch it again.") from None
        if len(data) > MAX_BYTES:
            raise OfaxError(f"{path} is over {MAX_BYTES >> 20} MB. Scale it down.")
        return data
