"""Where the files of each name are. Millions fit, as SQLite keeps all but a cache on disk."""

import sqlite3
import threading
import weakref
from collections.abc import Iterable

from ofax.errors import OfaxError

Place = tuple[str, str, str]
"""Where a file is: its folder, its zip if any, and its own spelling of its name."""


def _pack(*texts: str) -> bytes:
    """A file's name need not be valid Unicode, but a path cannot hold a zero byte."""
    return "\0".join(texts).encode(errors="surrogatepass")


def _unpack(data: bytes) -> list[str]:
    return data.decode(errors="surrogatepass").split("\0")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


class NameIndex:
    def __init__(self, files: Iterable[tuple[str, Place]]) -> None:
        self._lock = threading.Lock()
        self._database = database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, database.close)
        rows = ((_pack(_stem(name).lower()), _pack(name), _pack(*place)) for name, place in files)
        try:
            database.execute("CREATE TABLE files (stem BLOB, name BLOB, place BLOB)")
            database.executemany("INSERT INTO files VALUES (?, ?, ?)", rows)
            database.execute("CREATE INDEX stems ON files (stem)")
        except sqlite3.OperationalError as error:
            raise OfaxError(
                f"Cannot list the images: {error}. Set TMPDIR to a folder with free space."
            ) from None

    def with_stem(self, stem: str) -> list[tuple[str, Place]]:
        """The names and places of the files with this stem, in any case and with any ending."""
        query = "SELECT name, place FROM files WHERE stem = ? ORDER BY rowid"
        with self._lock:
            rows = self._database.execute(query, (_pack(stem.lower()),)).fetchall()
        found = ((_unpack(name)[0], *_unpack(place)) for name, place in rows)
        return [(name, (folder, archive, spelling)) for name, folder, archive, spelling in found]

    def places(self, name: str) -> list[Place]:
        return [place for found, place in self.with_stem(_stem(name)) if found == name]
