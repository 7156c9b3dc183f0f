"""Holds a task's rows on disk while they are checked and grouped, so memory stays flat."""

import dataclasses
import itertools
import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ofax.errors import OfaxError
from ofax.readers.assets import INLINE
from ofax.readers.rows import UNSPLIT, Row
from sharding.record import encode_example, with_extras

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE rows (
    key TEXT PRIMARY KEY, id TEXT, split TEXT, image TEXT, body TEXT, origin TEXT,
    alias TEXT, extras TEXT
);
CREATE TABLE images (name TEXT PRIMARY KEY, sha256 TEXT, extension TEXT, bytes INTEGER);
"""

# Images with the same bytes are one record. Ordering by id makes the shards, and so the
# sampler's choices, independent of the order of rows and the names of files.
_RECORDS = """
SELECT sha256, name, extension, bytes, coalesce(alias, id), body, extras FROM (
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
    ids: list[str]
    examples: list[str]
    """As they are fingerprinted,"""
    stored: list[str]
    """and as they are written."""


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)

    def add(self, row: Row) -> str | None:
        """Says why, if the row adds no example. Another row under the same id is refused."""
        example, execute = row.example, self._database.execute
        key = f"{row.split}/{example.id}" if row.id_within_split else example.id
        place, body = (row.split, row.image_name), encode_example(example)
        file = example.file or ("" if row.image_name.startswith(INLINE) else row.image_name)
        extras = {name: v for name, v in (("file", file), ("columns", example.columns)) if v}
        values = (key, example.id, *place, body, row.origin, row.alias, json.dumps(extras))
        if execute("INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", values).rowcount:
            return None
        query = "SELECT split, image, body, origin FROM rows WHERE key = ?"
        split, image, earlier, origin = execute(query, (key,)).fetchone()
        if (split, image, earlier) == (*place, body):
            return "exact repeats of an earlier row"
        answers = json.loads(earlier).get("answers", {})
        alike = encode_example(dataclasses.replace(example, answers=answers)) == earlier
        if not (row.one_of_several and alike and (split, image) == place):
            raise OfaxError(
                f"{row.origin}: the id {example.id} already belongs to {origin}. "
                "Give each row an id of its own."
            )
        merged = dataclasses.replace(
            example, answers=dict(sorted({**answers, **example.answers}.items()))
        )
        execute("UPDATE rows SET body = ? WHERE key = ?", (encode_example(merged), key))
        return "further answers, merged into their question"

    def without_pictures(self) -> list[tuple[str, str, str]]:
        """The id, image and origin of each row whose image did not pass."""
        query = "SELECT id, image, origin FROM rows WHERE image NOT IN (SELECT name FROM images)"
        return self._database.execute(f"{query} ORDER BY rowid").fetchall()

    def divide_unsplit(self) -> None:
        """A tenth of those images each go to val and test, in the order of their checksums.

        An image that rows already place in a split takes its other rows there.
        """
        execute = self._database.execute
        joined = "FROM rows JOIN images ON image = name"
        digests = [
            d
            for (d,) in execute(
                f"SELECT DISTINCT sha256 {joined} WHERE split = ? ORDER BY 1", (UNSPLIT,)
            )
        ]
        if not digests:
            return
        held = max(round(len(digests) / 10), len(digests) >= 3)
        names = itertools.chain(["val"] * held, ["test"] * held, itertools.repeat("train"))
        splits = dict(zip(digests, names, strict=False))
        splits |= dict(execute(f"SELECT sha256, split {joined} WHERE split != ?", (UNSPLIT,)))
        self._database.create_function("split_of", 1, splits.get)
        execute(
            "UPDATE rows SET split = split_of(sha256) FROM images WHERE image = name AND split = ?",
            (UNSPLIT,),
        )

    def drop_unusable_aliases(self) -> bool:
        """The user's ids serve only if every row has one, and no split has one twice."""
        query = "SELECT count(*), count(alias), count(DISTINCT split || '/' || alias) FROM rows"
        rows, named, distinct = self._database.execute(query).fetchone()
        if unusable := named > 0 and distinct < rows:
            self._database.execute("UPDATE rows SET alias = NULL")
        return bool(unusable)

    def count_images(self) -> int:
        return self._database.execute("SELECT count(DISTINCT image) FROM rows").fetchone()[0]

    def image_names(self) -> Iterator[str]:
        return (name for (name,) in self._database.execute("SELECT DISTINCT image FROM rows"))

    def add_picture(self, picture: Picture) -> None:
        self._database.execute(
            "INSERT INTO images VALUES (?, ?, ?, ?)", dataclasses.astuple(picture)
        )

    def records(self, split: str) -> Iterator[Record]:
        rows = self._database.execute(_RECORDS, (split,))
        for _, group in itertools.groupby(rows, key=lambda row: row[0]):
            members = list(group)
            sha256, name, extension, size = members[0][:4]
            ids, bodies, extras = map(list, zip(*(row[4:] for row in members), strict=True))
            stored = [
                with_extras(body, {"id": row_id, **json.loads(more)})
                for row_id, body, more in zip(ids, bodies, extras, strict=True)
            ]
            yield Record(Picture(name, sha256, extension, size), ids, bodies, stored)

    def close(self) -> None:
        self._database.close()
        self._path.unlink()
