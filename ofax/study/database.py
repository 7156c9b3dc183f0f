"""A study's SQLite file. Every change is on disk before its function returns."""

import dataclasses
import json
import math
import secrets
import sqlite3
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ofax.common.files import check_version
from ofax.errors import OfaxError
from ofax.study.protocol import DATASET, SIDES, Item, Judgement, Rating, Ratings

FORMAT_VERSION = 2
DATABASE = "study.sqlite"
LEASE_SECONDS = 30 * 60
"""How long an item stays set aside for a rater who has opened it,"""
IDLE_SECONDS = 2 * 60
"""and how long if another rater would otherwise have to wait for it."""

ATTEMPTS = 3
"""An item that raters keep getting wrong is given up after this many times its due."""

_SCHEMA = """
PRAGMA user_version = 1;
CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT);
CREATE TABLE items (number INTEGER PRIMARY KEY, content TEXT);
CREATE TABLE raters (token TEXT PRIMARY KEY, code TEXT UNIQUE);
CREATE TABLE assignments (
    id TEXT PRIMARY KEY,
    item INTEGER REFERENCES items,
    rater TEXT REFERENCES raters,
    first TEXT,      -- The side that is shown first.
    opened REAL,
    answer INTEGER,  -- The rater's own answer to the task.
    rating TEXT,
    UNIQUE (item, rater)
);
CREATE INDEX by_rater ON assignments (rater);
"""

_MIGRATIONS = {
    1: (
        "ALTER TABLE raters ADD COLUMN participant TEXT",
        "CREATE UNIQUE INDEX by_participant ON raters (participant)",
        "ALTER TABLE raters ADD COLUMN finished INTEGER",  # They have been shown their code.
        "ALTER TABLE assignments ADD COLUMN rated REAL",
    )
}
"""From each version to the next. A new study also starts at version 1."""

# A rating will be kept if its rater answers the task rightly, and is not excluded.
_NEEDIEST_ITEM = """
SELECT number, count(id) AS taken FROM items
LEFT JOIN assignments ON item = number AND (rating IS NOT NULL OR opened > :fresh)
    AND rater NOT IN (
        SELECT token FROM raters, json_each(:excluded) WHERE value IN (code, participant)
    )
WHERE number NOT IN (SELECT item FROM assignments WHERE rater = :rater)
GROUP BY number
HAVING taken < :attempts
    AND taken - total(answer != json_extract(content, '$.right')) < :raters
ORDER BY taken, random() LIMIT 1
"""


_FINISHED, _SENT_AWAY = 1, -1
"""In the column `finished`. Someone who was sent away has no code, and may try again."""


class Terms(NamedTuple):
    """What a rater is asked for, and gets at the end."""

    items: int
    completion_code: str | None
    return_url: str | None


class Rater(NamedTuple):
    code: str
    rated: int
    finished: bool
    participant: str | None
    sent_away: bool

    @classmethod
    def of(cls, code: str, rated: int, ending: int | None, participant: str | None) -> "Rater":
        return cls(code, rated, ending == _FINISHED, participant, ending == _SENT_AWAY)


@dataclasses.dataclass(frozen=True)
class Assignment:
    id: str
    item: Item
    sides: tuple[str, ...]
    """In the order shown."""
    answer: int | None


def create(path: Path, items: Sequence[Item], settings: Mapping[str, Any]) -> None:
    keys = {name: secrets.token_urlsafe(24) for name in ("rater_key", "results_key")}
    with closing(sqlite3.connect(path)) as database, database:
        database.executescript(_SCHEMA)
        pairs = [(name, json.dumps(value)) for name, value in {**settings, **keys}.items()]
        database.executemany("INSERT INTO settings VALUES (?, ?)", pairs)
        contents = [(json.dumps(dataclasses.asdict(item)),) for item in items]
        database.executemany("INSERT INTO items (content) VALUES (?)", contents)
    path.chmod(0o600)  # It holds the keys.


class Study:
    def __init__(self, path: Path) -> None:
        self.path = path / DATABASE if path.is_dir() else path
        if not self.path.is_file():
            raise OfaxError(f"There is no study at {path}. Give the --out of `ofax study build`.")
        try:
            with self._transaction() as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                check_version(version, FORMAT_VERSION, self.path)
                for earlier in range(version, FORMAT_VERSION):
                    for statement in (
                        *_MIGRATIONS[earlier],
                        f"PRAGMA user_version = {earlier + 1}",
                    ):
                        database.execute(statement)
                self.settings = {
                    k: json.loads(v) for k, v in database.execute("SELECT * FROM settings")
                }
                self.items = {
                    n: Item(**json.loads(c)) for n, c in database.execute("SELECT * FROM items")
                }
        except sqlite3.DatabaseError as error:
            raise OfaxError(f"{self.path} is not a whole study ({error}). Restore it.") from None

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self.path, timeout=60)) as database, database:
            database.execute("PRAGMA synchronous = EXTRA")
            database.execute("BEGIN IMMEDIATE")
            yield database

    def remember(self, **settings: Any) -> None:
        """Stores those that are given, so that a restart without its flags changes nothing.

        Whoever has finished keeps the terms on which they did.
        """
        given = {name: value for name, value in settings.items() if value is not None}
        finished = (rater for rater in self.raters() if rater.finished)
        given["finished_on"] = {rater.code: self.terms_of(rater) for rater in finished}
        with self._transaction() as database:
            pairs = [(name, json.dumps(value)) for name, value in given.items()]
            database.executemany("REPLACE INTO settings VALUES (?, ?)", pairs)
        self.settings |= given

    def join(self, participant: str | None = None) -> str:
        """A rater's token, with which they can come back. A participant always gets the same."""
        token, code = secrets.token_urlsafe(24), secrets.token_hex(5).upper()
        with self._transaction() as database:
            known = database.execute(
                "SELECT token FROM raters WHERE participant = ?", [participant]
            )
            if row := known.fetchone():
                return row[0]
            database.execute("INSERT INTO raters VALUES (?, ?, ?, 0)", (token, code, participant))
        return token

    def progress(self, rater: str) -> Rater | None:
        """None for an unknown token."""
        query = (
            "SELECT code, count(rating), finished, participant FROM raters "
            "LEFT JOIN assignments ON rater = token WHERE token = ? GROUP BY token"
        )
        with closing(sqlite3.connect(self.path, timeout=60)) as database:
            row = database.execute(query, (rater,)).fetchone()
        return row and Rater.of(*row)

    def raters(self) -> list[Rater]:
        """All who have opened the form, in the order in which they came."""
        query = (
            "SELECT code, count(rating), finished, participant FROM raters "
            "LEFT JOIN assignments ON rater = token GROUP BY token ORDER BY raters.rowid"
        )
        with closing(sqlite3.connect(self.path, timeout=60)) as database:
            return [Rater.of(*row) for row in database.execute(query)]

    @property
    def items_per_rater(self) -> int:
        """The most that one may be given."""
        return min(self.settings.get("per_rater", len(self.items)), len(self.items))

    def terms_of(self, rater: Rater) -> Terms:
        if earlier := self.settings.get("finished_on", {}).get(rater.code):
            return Terms(*earlier)
        code, way_back = map(self.settings.get, ("completion_code", "return_url"))
        return Terms(self.items_per_rater, code, way_back)

    def end(self, rater: str, *, with_code: bool) -> None:
        with self._transaction() as database:
            ending = _FINISHED if with_code else _SENT_AWAY
            database.execute("UPDATE raters SET finished = ? WHERE token = ?", (ending, rater))

    def _find(
        self, database: sqlite3.Connection, condition: str, *values: str
    ) -> Assignment | None:
        query = f"SELECT id, item, first, answer FROM assignments WHERE {condition}"
        if (row := database.execute(query, values).fetchone()) is None:
            return None
        sides = SIDES if row[2] == SIDES[0] else SIDES[::-1]
        return Assignment(row[0], self.items[row[1]], sides, row[3])

    def next_for(self, rater: str, excluded: Collection[str] = ()) -> Assignment | None:
        """The rater's open item, or else one that is new to them and still needs raters."""
        with self._transaction() as database:
            if found := self._find(database, "rater = ? AND rating IS NULL", rater):
                return found
            item = self._neediest(database, rater, excluded, LEASE_SECONDS)
            item = item or self._neediest(database, rater, excluded, IDLE_SECONDS)
            if item is None:
                return None
            new = (secrets.token_urlsafe(12), item, rater, secrets.choice(SIDES), time.time())
            database.execute(
                "INSERT INTO assignments VALUES (?, ?, ?, ?, ?, NULL, NULL, NULL)", new
            )
            database.execute("UPDATE raters SET finished = 0 WHERE token = ?", (rater,))
            return self._find(database, "id = ?", new[0])

    def may_need(self, rater: str, excluded: Collection[str]) -> bool:
        """Whether they would get an item, if those who now hold it never sent their ratings."""
        with closing(sqlite3.connect(self.path, timeout=60)) as database:
            return self._neediest(database, rater, excluded, -math.inf) is not None

    def _neediest(
        self, database: sqlite3.Connection, rater: str, excluded: Collection[str], lease: float
    ) -> int | None:
        values = {
            "fresh": time.time() - lease,
            "rater": rater,
            "raters": self.settings["raters"],
            "attempts": ATTEMPTS * self.settings["raters"],
            "excluded": json.dumps(list(excluded)),
        }
        row = database.execute(_NEEDIEST_ITEM, values).fetchone()
        return row and row[0]

    @contextmanager
    def _own(self, rater: str, assignment: str) -> Iterator[tuple[sqlite3.Connection, Assignment]]:
        with self._transaction() as database:
            if (found := self._find(database, "id = ? AND rater = ?", assignment, rater)) is None:
                raise OfaxError("That item was not given to you. Reload the page.")
            yield database, found

    def answer(self, rater: str, assignment: str, option: int) -> None:
        """The first answer stands, because the explanations that follow give the right one away."""
        with self._own(rater, assignment) as (database, found):
            if option not in range(len(found.item.options)):
                raise OfaxError("Choose one of the answers.")
            database.execute(
                "UPDATE assignments SET answer = ? WHERE id = ? AND answer IS NULL",
                (option, assignment),
            )

    def rate(
        self, rater: str, assignment: str, judgements: Sequence[Judgement], preferred: int | None
    ) -> None:
        """`judgements` and `preferred` go by the order shown. An exact repeat changes nothing."""
        with self._own(rater, assignment) as (database, found):
            if found.answer is None:
                raise OfaxError("Answer the question first.")
            rating = {
                side: dataclasses.asdict(j) for side, j in zip(found.sides, judgements, strict=True)
            }
            preference = "neither" if preferred is None else found.sides[preferred]
            content = json.dumps({**rating, "preference": preference})
            update = (
                "UPDATE assignments SET rating = :rating, rated = ifnull(rated, :now) "
                "WHERE id = :id AND ifnull(rating, :rating) = :rating"
            )
            values = {"rating": content, "id": assignment, "now": time.time()}
            if not database.execute(update, values).rowcount:
                raise OfaxError("This item was already rated in another window. Reload the page.")

    def ratings(self) -> list[Rating]:
        """A rater is named by their completion code, never by their token."""
        query = (
            "SELECT item, code, answer, rating, participant, round(rated - opened, 1) "
            "FROM assignments JOIN raters ON rater = token WHERE rating IS NOT NULL "
            "ORDER BY item, code"
        )
        with closing(sqlite3.connect(self.path, timeout=60)) as database:
            rows = database.execute(query).fetchall()
        found = []
        for number, code, answer, content, participant, seconds in rows:
            item, rating = self.items[number], json.loads(content)
            judgements = {
                s: Judgement(rating[s]["verdict"], tuple(rating[s]["shortcomings"])) for s in SIDES
            }
            texts = item.explanations["model"], tuple(item.references)
            found.append(
                Rating(
                    item.task,
                    item.id,
                    code,
                    answer == item.right,
                    judgements,
                    rating["preference"],
                    *texts,
                    participant,
                    seconds,
                    item.explanations["reference"],
                )
            )
        return found

    def gathered(self) -> Ratings:
        names = {"model": "model", "reference": self.settings.get("against", DATASET)}
        name = self.settings.get("name") or self.path.resolve().parent.name
        return Ratings(
            name,
            self.settings.get("names", names),
            self.ratings(),
            frozenset(self.settings.get("excluded", ())),
        )


def read_study(path: Path) -> Ratings:
    """From a copy, so that scoring needs no right to write, and never migrates a file."""
    source = path / DATABASE if path.is_dir() else path
    if not source.is_file():
        raise OfaxError(f"There is no study at {path}. Give the --out of `ofax study build`.")
    with tempfile.TemporaryDirectory(prefix="ofax-") as scratch:
        (folder := Path(scratch, source.resolve().parent.name)).mkdir(exist_ok=True)
        try:
            with (
                closing(sqlite3.connect(source, timeout=60)) as whole,
                closing(sqlite3.connect(folder / DATABASE)) as copy,
            ):
                whole.backup(copy)
                check_version(
                    copy.execute("PRAGMA user_version").fetchone()[0], FORMAT_VERSION, source
                )
        except sqlite3.DatabaseError as error:
            raise OfaxError(f"{source} is not a whole study ({error}). Restore it.") from None
        return Study(folder).gathered()
