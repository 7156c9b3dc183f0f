"""What new rows do to the rows that a task holds already."""

from collections import Counter
from dataclasses import dataclass, replace

from ofax.errors import OfaxError, abridge
from ofax.readers.fields.answers import choice_meant
from ofax.readers.rows import UNSPLIT
from ofax.records import Example
from ofax.tasks import TASKS
from sharding.agreement import corrected
from sharding.dividing import most_held_out
from sharding.spool import Held, Spool, asked_by

_INDEXES = """
CREATE INDEX {0}_ids ON {0} (id);
CREATE INDEX {0}_questions ON {0} (image, asked);
CREATE INDEX IF NOT EXISTS digests ON images (sha256);
CREATE INDEX IF NOT EXISTS photos ON images (photo);
"""
_OPTIONAL_FIELDS = ("choices", "context", "boxes", "instruction")

_LOST = """
SELECT old.split, old.id FROM earlier AS old JOIN images AS its ON old.image = its.name
WHERE NOT EXISTS (
    SELECT 1 FROM images CROSS JOIN rows ON rows.image = images.name AND rows.asked = old.asked
    WHERE images.photo = its.photo AND {fit}
) AND NOT EXISTS (
    SELECT 1 FROM rows CROSS JOIN images ON rows.image = images.name
    WHERE coalesce(rows.alias, rows.id) = old.id AND (? OR images.photo = its.photo) AND {fit}
)
""".format(
    fit="""(old.split = 'train' OR rows.split IN (old.split, 'test'))
    AND (json_extract(rows.body, '$.answers') NOT NULL
        OR json_extract(old.body, '$.answers') IS NULL)"""
)


def refuse_loss(spool: Spool, folder: object) -> None:
    """Refuses to let a val or test row go, or over a tenth of all rows. A corrected row stays."""
    spool.database.executescript(
        _INDEXES.format("rows") + "CREATE INDEX stored_ids ON rows (coalesce(alias, id));"
    )
    lost = Counter[str]()
    examples = {}
    for split, row_id in spool.database.execute(_LOST, (spool.task in TASKS,)):
        lost[split] += 1
        examples[split] = row_id
    total = spool.count("earlier")
    if lost.keys() - {"train"} or lost.total() > total / 10:
        counts = [
            f"{count:,} of {split}, such as {examples[split]}" for split, count in lost.items()
        ]
        raise OfaxError(
            f"{folder} holds {total:,} rows, and {lost.total():,} of them would go, or leave their "
            f"split:{abridge(counts)}\nTo keep them and add the new rows, give --add. To let them "
            "go, give --replace."
        )


@dataclass
class Growth:
    """What --add did with the rows that it was given."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    """They were there already, just so."""
    reasons_removed: int = 0
    """Corrections of the answer alone, which now have no explanation."""


class Adding:
    """Lets each new row replace the earlier ones that it corrects, and keeps the others."""

    def __init__(self, spool: Spool, *, may_lose: bool) -> None:
        self._spool = spool
        self._may_lose = may_lose
        self._growth = Growth()
        self._replaced: set[int] = set()
        self._by_id = 0
        self._strangers: list[str] = []

    def __call__(self) -> Growth:
        spool = self._spool
        spool.database.executescript(
            _INDEXES.format("earlier")
            + "CREATE INDEX words ON earlier (image, json_extract(body, '$.question'));"
        )
        for row in spool.each("rows"):
            self._take(row)
        if len(self._strangers) > max(self._by_id / 2, 1):
            self._refuse_strangers()
        gone = [(number,) for number in self._replaced]
        spool.database.executemany("DELETE FROM earlier WHERE rowid = ?", gone)
        spool.database.execute("INSERT INTO rows SELECT * FROM earlier")
        return self._growth

    def _take(self, row: Held) -> None:
        is_named = row.fields is None or "id" in row.fields or row.alias is not None
        row = replace(row, example=replace(row.example, id=row.alias or row.example.id), alias=None)
        by_id = self._with_id(row) if is_named else []
        if alike := by_id or self._with_question(row):
            row = replace(row, example=_completed(row, alike[0].example))
        same = self._of_picture(row, "asked = ?", asked_by(row.example))
        old = list({each.number: each for each in (*by_id, *same)}.values())
        if not old:
            self._growth.added += 1
            self._spool.update(row)
            return
        waiting = [each for each in old if each.number not in self._replaced]
        example = self._succeeding(row, old)
        if waiting and not is_named:
            twin = next((each for each in waiting if each.example.id == example.id), waiting[0])
            example = replace(example, id=twin.example.id)
        split = most_held_out([row.split, *(each.split for each in old)])
        if len(old) == len(waiting) == 1 and _is_as(old[0], example, row.digest, split):
            self._growth.unchanged += 1
            self._spool.remove("rows", [row])
            return
        self._growth.replaced += 1
        had_reasons = any(each.example.explanations for each in old)
        self._growth.reasons_removed += had_reasons and not example.explanations
        self._replaced.update(each.number for each in old)
        self._spool.update(replace(row, example=example, split=split))

    def _succeeding(self, row: Held, old: list[Held]) -> Example:
        if row.fields is None:
            return row.example
        example = row.example
        if not example.answers:
            example = replace(example, answers=old[0].example.answers)
        # An id may have passed to another question, whose reasons are of no use here.
        alike = [each.example for each in old if each.photo == row.photo]
        return corrected(example, alike)

    def _of_picture(self, row: Held, condition: str, value: object) -> list[Held]:
        if row.fields is None:  # A published dataset may ask the same under two ids.
            return []
        images = "image IN (SELECT name FROM images WHERE sha256 = ?)"
        return self._spool.held("earlier", f"{images} AND {condition}", row.digest, value)

    def _with_question(self, row: Held) -> list[Held]:
        """The one earlier row with this picture and question, if there is just one."""
        found = self._of_picture(row, "json_extract(body, '$.question') = ?", row.example.question)
        return found if len({asked_by(each.example) for each in found}) == 1 else []

    def _with_id(self, row: Held) -> list[Held]:
        """Ids may start again in each split."""
        found = self._spool.held("earlier", "id = ?", row.example.id)
        if same_photo := [each for each in found if each.photo == row.photo]:
            self._by_id += 1
            return [each for each in same_photo if each.split == row.split] or same_photo[:1]
        found = [each for each in found if row.split in (UNSPLIT, each.split)]
        if found and row.fields is not None:
            self._by_id += 1
            self._strangers.append(f"{row.origin} and {found[0].origin}")
            if len(found) > 1 or found[0].example.question != row.example.question:
                self._refuse_strangers()
        return found[:1]

    def _refuse_strangers(self) -> None:
        if not self._may_lose:
            raise OfaxError(
                "The ids seem to start again. These rows have one id, and different pictures:"
                f"{abridge(self._strangers, 3)}\nIf the rows are new, give them new ids, or give "
                "--ignore-column for that column. If they take the old ones' places, also give "
                "--replace."
            )


def _completed(row: Held, old: Example) -> Example:
    """A table of corrections need not repeat the columns that it does not correct."""
    if row.fields is None:
        return row.example
    lacking = {name: getattr(old, name) for name in _OPTIONAL_FIELDS if name not in row.fields}
    example = replace(row.example, **lacking)
    if not lacking.get("choices"):
        return example
    answers = {choice_meant(answer, old.choices) or "": 1.0 for answer in example.answers}
    if "" in answers:
        raise OfaxError(
            f"{row.origin}: the answer is none of the choices that this question has had: "
            f"{' | '.join(old.choices):.500}. Correct it, or give the table a column choices."
        )
    return replace(example, answers=answers)


def _is_as(old: Held, example: Example, digest: str, split: str) -> bool:
    same_cells = old.example.columns == example.columns
    return (old.example, old.digest, old.split) == (example, digest, split) and same_cells
