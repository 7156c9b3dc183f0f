"""Holds a task's rows on disk while they are checked and grouped, so memory stays flat."""

import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ofax.errors import OfaxError
from ofax.readers.rows import Row
from sharding.record import encode_example

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE rows (id TEXT PRIMARY KEY, split TEXT, image TEXT, body TEXT, origin TEXT);
CREATE TABLE images (name TEXT PRIMARY KEY, sha256 TEXT, extension TEXT, bytes INTEGER);
"""

# Images with the same bytes are one record. Ordering by id makes the shards, and so the
# sampler's choices, independent of the order of rows and the names of files.
_RECORDS = """
SELECT sha256, name, extension, bytes, body FROM (
    SELECT *, min(id) OVER (PARTITION BY sha256) AS first_id
    FROM rows JOIN images ON rows.image = images.name WHERE split = ?
) ORDER BY first_id, id
"""


@dataclass(frozen=True)
class Picture:
    """An image that has been found and decoded."""

    name: str
    sha256: str
    extension: str
    bytes: int


@dataclass(frozen=True)
class Record:
    picture: Picture
    examples: list[str]


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)

    def add(self, row: Row) -> bool:
        """False if the very same row is there already. Another row with its id is refused."""
        content = (row.split, row.image_name, encode_example(row.example))
        try:
            self._database.execute(
                "INSERT INTO rows VALUES (?, ?, ?, ?, ?)", (row.example.id, *content, row.origin)
            )
        except sqlite3.IntegrityError:
            *earlier, origin = self._database.execute(
                "SELECT split, image, body, origin FROM rows WHERE id = ?", (row.example.id,)
            ).fetchone()
            if tuple(earlier) == content:
                return False
            raise OfaxError(
                f"{row.origin}: the id {row.example.id} already belongs to {origin}. "
                "Give each row an id of its own."
            ) from None
        return True

    def count_images(self) -> int:
        return self._database.execute("SELECT count(DISTINCT image) FROM rows").fetchone()[0]

    def named_images(self) -> Iterator[tuple[str, str]]:
        """Each image's name, and the first row that names it."""
        query = "SELECT image, origin, min(rowid) FROM rows GROUP BY image"
        return ((name, origin) for name, origin, _ in self._database.execute(query))

    def add_pictures(self, pictures: Iterable[Picture]) -> None:
        self._database.executemany(
            "INSERT INTO images VALUES (?, ?, ?, ?)",
            ((p.name, p.sha256, p.extension, p.bytes) for p in pictures),
        )

    def records(self, split: str) -> Iterator[Record]:
        rows = self._database.execute(_RECORDS, (split,))
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            members = list(group)
            sha256, name, extension, size, _ = members[0]
            yield Record(Picture(name, sha256, extension, size), [row[-1] for row in members])

    def close(self) -> None:
        self._database.close()
        self._path.unlink()
