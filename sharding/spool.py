"""Holds a task's rows on disk while they are checked and grouped, so memory stays flat."""

import dataclasses
import hashlib
import itertools
import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.readers.assets import INLINE
from ofax.readers.rows import UNSPLIT, Row
from ofax.records import SPLITS, Inputs
from sharding.pictures import Picture, connected, file_names, joint_name
from sharding.record import encode_example, with_extras

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE rows (
    key TEXT PRIMARY KEY, id TEXT, split TEXT, image TEXT, body TEXT, origin TEXT,
    alias TEXT, extras TEXT, asked BLOB, answered BLOB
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
_CONFLICTS = """
SELECT count(*), sha256, asked FROM rows JOIN images ON image = name WHERE answered NOT NULL
GROUP BY sha256, asked HAVING count(DISTINCT answered) > 1 ORDER BY min(rows.rowid)
"""
_PAIR = """
SELECT origin FROM rows JOIN images ON image = name
WHERE sha256 = ? AND asked = ? AND answered NOT NULL GROUP BY answered ORDER BY rows.rowid LIMIT 2
"""


@dataclass(frozen=True)
class Record:
    picture: Picture
    ids: list[str]
    examples: list[str]
    """As they are fingerprinted,"""
    stored: list[str]
    """and as they are written."""


def _digest(*content: Any) -> bytes:
    return hashlib.blake2b(repr(content).encode(), digest_size=8).digest()


def _own_id(shared: str, image_name: str, body: str) -> str:
    """From the row's content, so that it does not depend on the order of the rows."""
    return f"{shared}#{_digest(image_name, body).hex()[:8]}"


def _safest(splits: Iterable[str | None]) -> str | None:
    """What was trained on stays in train."""
    found = set(splits)
    return next((name for name in SPLITS if name in found), None)


def _with_own_id(row: Row) -> Row:
    own_id = _own_id(
        row.example.id, joint_name(row.image_name, row.example), encode_example(row.example)
    )
    return dataclasses.replace(row, example=dataclasses.replace(row.example, id=own_id))


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)
        self._shared_keys: set[str] = set()

    def add(self, row: Row) -> str | None:
        """Says why, if the row adds no example. Another row under the same id is refused."""
        example, execute = row.example, self._database.execute
        key = f"{row.split}/{example.id}" if row.id_within_split else example.id
        if key in self._shared_keys:
            return self.add(_with_own_id(row))
        image_name = joint_name(row.image_name, example)
        place = (row.split, image_name)
        body = encode_example(example)
        file = example.file
        if not file and isinstance(row.image_name, str) and not image_name.startswith(INLINE):
            file = image_name
        extras = {name: v for name, v in (("file", file), ("columns", example.columns)) if v}
        values = (key, example.id, *place, body, row.origin, row.alias, json.dumps(extras))
        asked = _digest(
            example.question, example.choices, sorted(example.boxes.items()), example.context
        )
        answered = _digest(sorted(example.answers)) if example.answers else None
        insert = "INSERT OR IGNORE INTO rows VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        if execute(insert, (*values, asked, answered)).rowcount:
            return None
        query = "SELECT split, image, body, origin FROM rows WHERE key = ?"
        split, image, earlier, origin = execute(query, (key,)).fetchone()
        if (split, image, earlier) == (*place, body):
            return "exact repeats of an earlier row"
        if row.may_share_id:
            self._shared_keys.add(key)
            own_id = _own_id(example.id, image, earlier)
            renamed = (f"{split}/{own_id}", own_id, with_extras(earlier, {"id": own_id}), key)
            execute("UPDATE rows SET key = ?, id = ?, body = ? WHERE key = ?", renamed)
            return self.add(row)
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

    def divide_unsplit(self, earlier: Callable[[], Mapping[str, str]]) -> int:
        """A tenth of those images each go to val and test, in the order of their checksums.

        An image that rows already place in a split takes its other rows there. One that `earlier`
        gives a split keeps it, and new images make up the tenths. Images that are linked by rows
        with several go together, and count as one. Returns how many kept theirs.
        """
        execute = self._database.execute
        joined = "FROM rows JOIN images ON image = name"
        query = f"SELECT DISTINCT sha256 {joined} WHERE split = ? ORDER BY 1"
        digests = [digest for (digest,) in execute(query, (UNSPLIT,))]
        if not digests:
            return 0
        placed = dict(execute(f"SELECT sha256, split {joined} WHERE split != ?", (UNSPLIT,)))
        unsplit = set(digests)
        linked = connected([*digests, *(digest for digest in placed if digest not in unsplit)])
        groups = [group for group in linked if group[0] in unsplit]
        known = earlier()
        chosen = [_safest(map(known.get, "+".join(group).split("+"))) for group in groups]
        kept = Counter(filter(None, chosen))
        held = max(round(len(groups) / 10), len(groups) >= 3)
        lacking = (name for name in ("val", "test") for _ in range(held - kept[name]))
        splits: dict[str, str] = {}
        for group, split in zip(groups, chosen, strict=True):
            drawn = split or next(lacking, "train")
            splits |= dict.fromkeys(group, _safest(map(placed.get, group)) or drawn)
        if len(groups) < 3 <= len(digests):
            log.warning(
                "Nearly all rows are linked by pictures that they share, so none can be held out. "
                "Give them a split column."
            )
        self._database.create_function("split_of", 1, splits.get)
        execute(
            "UPDATE rows SET split = split_of(sha256) FROM images WHERE image = name AND split = ?",
            (UNSPLIT,),
        )
        return kept.total()

    def first_rows(self, count: int) -> list[str]:
        """As they will be stored."""
        query = "SELECT body, extras FROM rows WHERE image IN (SELECT name FROM images) LIMIT ?"
        rows = self._database.execute(query, (count,))
        return [with_extras(body, json.loads(extras)) for body, extras in rows]

    def inputs(self) -> Inputs:
        names = self._database.execute("SELECT name FROM images")
        counts = {len(file_names(name)) for (name,) in names} or {1}
        query = "SELECT 1 FROM rows WHERE json_extract(body, '$.context') NOT NULL"
        has_context = self._database.execute(query).fetchone() is not None
        return Inputs(min(counts), max(counts), has_context)

    def count_unanswered(self) -> int:
        query = "SELECT count(*) FROM rows JOIN images ON image = name WHERE answered IS NULL"
        return self._database.execute(query).fetchone()[0]

    def conflicts(self) -> tuple[int, list[str]]:
        """How many rows have the picture and question of another row, but another answer. And
        the origins of two that conflict.
        """
        groups = self._database.execute(_CONFLICTS)
        count = 0
        pair: list[str] = []
        for rows, digest, asked in groups.fetchall():
            count += rows
            pair = pair or [origin for (origin,) in self._database.execute(_PAIR, (digest, asked))]
        return count, pair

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
