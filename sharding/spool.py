"""Holds a task's rows on disk while they are checked and grouped, so memory stays flat.

The table `rows` has those that will be written, and `earlier` those of the task's present shards.
A row that passes from there into `rows` is `untouched` until anything changes it.
"""

import dataclasses
import hashlib
import itertools
import json
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ofax.errors import OfaxError
from ofax.readers.assets import INLINE
from ofax.readers.rows import Row
from ofax.records import Example, Inputs
from ofax.tasks.spelling import variant_key
from sharding.pictures import Picture, file_names, joint_name
from sharding.record import Record, decode_example, encode_example, extras_of, with_extras

Table = Literal["rows", "earlier"]
REPEATS = "repeats of an earlier row, in all that the model sees"

_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE rows (
    key TEXT UNIQUE, id TEXT, split TEXT, image TEXT, body TEXT, extras TEXT, asked BLOB,
    origin TEXT, alias TEXT, chat TEXT, fields TEXT, untouched INTEGER
);
CREATE TABLE earlier AS SELECT * FROM rows;
CREATE TABLE images (
    name TEXT PRIMARY KEY, sha256 TEXT, extension TEXT, bytes INTEGER, photo TEXT, pixels TEXT
);
"""
_INDEXES = """
CREATE INDEX by_id ON {0} (coalesce(alias, id));
CREATE INDEX by_asked ON {0} (image, asked);
CREATE INDEX by_question ON {0} (image, json_extract(body, '$.question'));
CREATE INDEX by_digest ON images (sha256);
CREATE INDEX by_photo ON images (photo);
"""
_INSERT = "INSERT OR IGNORE INTO {} VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
_HELD = """
SELECT row.rowid, split, sha256, photo, pixels, body, extras, origin, alias, fields
FROM {} AS row JOIN images ON image = name WHERE {} ORDER BY row.rowid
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
class Held:
    """A row in the spool. Its example has no pictures."""

    number: int
    split: str
    digest: str
    """Of its pictures' bytes."""
    photo: str
    """The same for copies of those pictures."""
    pixels: str | None
    """Their widths and heights."""
    example: Example
    origin: str
    alias: str | None
    fields: list[str] | None
    """As `Row.fields`."""


def _digest(*content: Any) -> bytes:
    return hashlib.blake2b(repr(content).encode(), digest_size=8).digest()


def asked_by(example: Example) -> bytes:
    """Rows with the same pictures, and the same value here, ask the same."""
    question = variant_key(example.question.rstrip("?. "))
    spaced_alike = [" ".join(t.split()) for t in (question, example.context, example.instruction)]
    return _digest(spaced_alike, sorted(example.choices), sorted(example.boxes.items()))


def _own_id(shared: str, image_name: str, body: str) -> str:
    """From the row's content, so that it does not depend on the order of the rows."""
    return f"{shared}#{_digest(image_name, body).hex()[:8]}"


def _with_own_id(row: Row) -> Row:
    own_id = _own_id(
        row.example.id, joint_name(row.image_name, row.example), encode_example(row.example)
    )
    return dataclasses.replace(row, example=dataclasses.replace(row.example, id=own_id))


def _but_for_variants(example: Example) -> Example:
    answers = {variant_key(answer): credit for answer, credit in example.answers.items()}
    return dataclasses.replace(example, answers=answers)


class Spool:
    def __init__(self, path: Path, task: str) -> None:
        self.task = task
        self.database = sqlite3.connect(path)
        self.database.executescript(_SCHEMA)
        self._path = path
        self._shared_keys: set[str] = set()

    def add(self, row: Row) -> str | None:
        """Says why, if the row adds no example."""
        example = row.example
        key = f"{row.split}/{example.id}" if row.id_within_split else example.id
        if key in self._shared_keys:
            return self.add(_with_own_id(row))
        if self.insert("rows", row, key):
            return None
        query = "SELECT split, image, body, origin FROM rows WHERE key = ?"
        split, image, body, origin = self.database.execute(query, (key,)).fetchone()
        in_same_place = (split, image) == (row.split, joint_name(row.image_name, example))
        first = decode_example(self.task, json.loads(body))
        if in_same_place and self._encoded(first) == self._encoded(example):
            last = "UPDATE rows SET rowid = (SELECT max(rowid) + 1 FROM rows) WHERE key = ?"
            self.database.execute(last, (key,))  # It may undo a correction in between.
            return REPEATS
        with_its_boxes = dataclasses.replace(example, evidence=first.evidence, canvas=first.canvas)
        if in_same_place and self._encoded(first) == self._encoded(with_its_boxes):
            raise OfaxError(
                f"{row.origin}: it is the same row as {origin}, with other boxes. Keep the one "
                "whose boxes are right, or make one row with all of them."
            )
        if row.may_share_id:
            self._shared_keys.add(key)
            own_id = _own_id(example.id, image, body)
            renamed = (f"{split}/{own_id}", own_id, with_extras(body, {"id": own_id}), key)
            self.database.execute(
                "UPDATE rows SET key = ?, id = ?, body = ? WHERE key = ?", renamed
            )
            return self.add(row)
        if row.fields is not None and asked_by(first) == asked_by(example):
            self.insert("rows", row)  # It may correct the first. `refuse_shared_ids` comes later.
            return None
        alike = encode_example(dataclasses.replace(example, answers=first.answers)) == body
        if not (row.one_of_several and alike and in_same_place):
            raise _shared_id(row.origin, example.id, origin)
        answers = dict(sorted({**first.answers, **example.answers}.items()))
        merged = encode_example(dataclasses.replace(example, answers=answers))
        self.database.execute("UPDATE rows SET body = ? WHERE key = ?", (merged, key))
        return "further answers, merged into their question"

    def _encoded(self, example: Example) -> str:
        return encode_example(example if example.choices else _but_for_variants(example))

    def insert(self, table: Table, row: Row, key: str | None = None) -> bool:
        """False if the key is taken."""
        example = row.example
        image_name = joint_name(row.image_name, example)
        is_a_file = isinstance(row.image_name, str) and not image_name.startswith(INLINE)
        if table == "rows" and is_a_file and not example.file:
            example = dataclasses.replace(example, file=image_name)
        content = (encode_example(example), json.dumps(extras_of(example)), asked_by(example))
        fields = None if row.fields is None else " ".join(row.fields)
        provenance = (row.origin, row.alias, row.chat, fields, table == "earlier")
        values = (key, example.id, row.split, image_name, *content, *provenance)
        return bool(self.database.execute(_INSERT.format(table), values).rowcount)

    def held(self, table: Table, condition: str, *values: Any) -> list[Held]:
        """The rows that meet a condition in SQL, in the order in which they came."""
        found = []
        for row in self.database.execute(_HELD.format(table, condition), values):
            number, split, digest, photo, pixels, body, extras, origin, alias, fields = row
            example = decode_example(self.task, json.loads(body) | json.loads(extras))
            fields = fields and fields.split()
            found.append(Held(number, split, digest, photo, pixels, example, origin, alias, fields))
        return found

    def each(self, table: Table, condition: str = "1") -> Iterator[Held]:
        """A few at a time, so that the caller may change them meanwhile."""
        (last,) = self.database.execute(f"SELECT max(rowid) FROM {table}").fetchone()
        for start in range(1, (last or 0) + 1, 1000):
            within = f"row.rowid BETWEEN ? AND ? AND {condition}"
            yield from self.held(table, within, start, start + 999)

    def asking_the_same(self, by: Literal["sha256", "photo"]) -> Iterator[list[Held]]:
        """Groups of several rows. With `photo`, their pictures may be copies."""
        query = f"""
            SELECT json_group_array(rows.rowid) FROM rows JOIN images ON image = name
            GROUP BY {by}, asked HAVING count(*) > 1 ORDER BY min(rows.rowid)
        """
        for (numbers,) in self.database.execute(query).fetchall():
            yield self.held("rows", "row.rowid IN (SELECT value FROM json_each(?))", numbers)

    def update(self, row: Held) -> None:
        example = row.example
        content = (encode_example(example), json.dumps(extras_of(example)), asked_by(example))
        self.database.execute(
            "UPDATE rows SET id = ?, alias = ?, split = ?, body = ?, extras = ?, asked = ?, "
            "untouched = 0 WHERE rowid = ?",
            (example.id, row.alias, row.split, *content, row.number),
        )

    def remove(self, table: Table, rows: Sequence[Held]) -> None:
        numbers = [(row.number,) for row in rows]
        self.database.executemany(f"DELETE FROM {table} WHERE rowid = ?", numbers)

    def count(self, table: Table, condition: str = "1", *values: Any) -> int:
        query = f"SELECT count(*) FROM {table} WHERE {condition}"
        return self.database.execute(query, values).fetchone()[0]

    def index(self, table: Table) -> None:
        """For finding its rows by their id, or by their picture and what they ask."""
        self.database.executescript(_INDEXES.format(table))

    def refuse_shared_ids(self) -> None:
        query = "SELECT split, id FROM rows GROUP BY 1, 2 HAVING count(*) > 1"
        if shared := self.database.execute(query).fetchone():
            first, second, *_ = self.held("rows", "split = ? AND id = ?", *shared)
            raise _shared_id(second.origin, shared[1], first.origin)

    def remove_without_pictures(self) -> list[tuple[str, str, str]]:
        """Gives the id, image and origin of each row whose image did not pass."""
        lacking = "FROM rows WHERE image NOT IN (SELECT name FROM images)"
        rows = self.database.execute(
            f"SELECT id, image, origin {lacking} ORDER BY rowid"
        ).fetchall()
        self.database.execute(f"DELETE {lacking}")
        return rows

    def inputs(self) -> Inputs:
        names = self.database.execute("SELECT DISTINCT image FROM rows")
        counts = {len(file_names(name)) for (name,) in names} or {1}
        context, instruction = (
            self.count("rows", f"json_extract(body, '$.{field}') NOT NULL") > 0
            for field in ("context", "instruction")
        )
        return Inputs(min(counts), max(counts), context, instruction)

    def drop_unusable_aliases(self) -> None:
        """The user's ids serve only if every row has one, and no split has one twice."""
        query = "SELECT count(*), count(alias), count(DISTINCT split || '/' || alias) FROM rows"
        rows, named, distinct = self.database.execute(query).fetchone()
        if named > 0 and distinct < rows:
            self.database.execute("UPDATE rows SET alias = NULL")

    def count_images(self) -> int:
        return self.database.execute("SELECT count(DISTINCT image) FROM rows").fetchone()[0]

    def image_names(self) -> Iterator[str]:
        return (name for (name,) in self.database.execute("SELECT DISTINCT image FROM rows"))

    def add_picture(self, picture: Picture) -> None:
        """Until copies have been sought, each picture is a photo of its own."""
        values = (*dataclasses.astuple(picture), picture.sha256)
        self.database.execute("INSERT OR IGNORE INTO images VALUES (?, ?, ?, ?, ?, NULL)", values)

    def records(self, split: str) -> Iterator[Record]:
        rows = self.database.execute(_RECORDS, (split,))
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
        self.database.close()
        self._path.unlink()


def _shared_id(origin: str, row_id: str, first_origin: str) -> OfaxError:
    return OfaxError(
        f"{origin}: the id {row_id} already belongs to {first_origin}. "
        "Give each row an id of its own, or give --ignore-column for the ids' column."
    )
