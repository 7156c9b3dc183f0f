"""What --add does: each new row replaces the earlier one that it corrects, and the others stay."""

import difflib
import re
from dataclasses import dataclass, replace

from ofax.errors import OfaxError, abridge
from ofax.readers.fields.answers import choice_meant
from ofax.readers.reviewed import HOW_ANSWERED, IN_SIGHT, REVIEWED_AT
from ofax.readers.rows import UNSPLIT
from ofax.records import Example
from sharding.agreement import agree, corrected
from sharding.dividing import most_held_out
from sharding.spool import Held, Spool, asked_by

_OPTIONAL_FIELDS = ("choices", "context", "boxes", "instruction")
_OF_THE_PICTURE = "image IN (SELECT name FROM images WHERE sha256 = ?)"
_NEW_PICTURES, _NEW_QUESTIONS = 1, 3
"""Known ids may bring so many. Any more, and the ids are taken to have started again."""


@dataclass
class Growth:
    """What --add did with the rows that it was given."""

    added: int = 0
    replaced: int = 0
    unchanged: int = 0
    """They were there already, just so."""
    reasons_removed: int = 0
    """Corrections of the answer alone, which now have no explanation."""
    reasons_kept: int = 0
    """Rows whose written reason has won over one that a review only accepted."""
    moved: int = 0
    """Known rows that the table has made more held out."""
    held_out_changed: int = 0
    """Val and test rows that have another answer now."""
    not_blind: int = 0
    """Left out: they are about val or test pictures, and their reviewer saw the model's answer."""


def is_reworded(question: str, other: str) -> bool:
    """Whether two texts differ by no more than a slip."""
    first, second = (re.findall(r"\w", text.lower())[:500] for text in (question, other))
    return first == second or difflib.SequenceMatcher(None, first, second, False).ratio() >= 0.9


class Adding:
    def __init__(self, spool: Spool, *, may_lose: bool) -> None:
        self._spool = spool
        self._may_lose = may_lose
        self._growth = Growth()
        self._replaced: set[int] = set()
        self._twins: dict[int, Held] = {}
        """New rows that are just as an earlier one, by that one's number."""
        self._new_pictures: list[str] = []
        self._new_questions: list[str] = []
        self._moved_by_a_name = ""

    def __call__(self) -> Growth:
        spool = self._spool
        spool.index("earlier")
        for row in spool.each("rows"):
            if self._would_flatter(row):
                self._growth.not_blind += 1
                spool.remove("rows", [row])
            else:
                self._take(row)
        if len(self._new_pictures) > _NEW_PICTURES or len(self._new_questions) > _NEW_QUESTIONS:
            self._refuse_ids()
        if self._moved_by_a_name and not self._growth.added:
            raise OfaxError(
                f"{self._moved_by_a_name}: these are all known rows, and the table's name would "
                "move them to another split. To correct them where they are, rename it. To move "
                "them, give --split."
            )
        for number, twin in self._twins.items():
            if number in self._replaced:  # A later row took its id for another question.
                self._growth.added += 1
                spool.update(twin)
            else:
                self._growth.unchanged += 1
                spool.remove("rows", [twin])
        gone = [(number,) for number in self._replaced]
        spool.database.executemany("DELETE FROM earlier WHERE rowid = ?", gone)
        spool.database.execute("INSERT INTO rows SELECT * FROM earlier")
        return self._growth

    def _would_flatter(self, row: Held) -> bool:
        if row.example.columns.get(HOW_ANSWERED) != IN_SIGHT:
            return False
        splits = {old.split for old in self._spool.held("earlier", "photo = ?", row.photo)}
        return bool(splits) and "train" not in splits

    def _take(self, row: Held) -> None:
        is_named = row.fields is None or "id" in row.fields or row.alias is not None
        example = replace(row.example, id=row.alias or row.example.id, added=row.fields is not None)
        row = replace(row, example=example, alias=None)
        by_id = self._with_id(row) if is_named else []
        if alike := [old for old in by_id if _is_about(row, old)] or self._with_question(row):
            row = replace(row, example=_completed(row, alike[0].example))
        same = [old for old in self._asking_the_same(row) if old not in by_id]
        same.sort(key=lambda old: old.example.explanations != row.example.explanations)
        known = [*by_id, *same]
        if not known:
            self._growth.added += 1
            self._spool.update(row)
            return
        split = most_held_out([row.split, *(old.split for old in known)])
        self._succeed(replace(row, split=split), known, keeps_id=is_named)

    def _succeed(self, row: Held, known: list[Held], *, keeps_id: bool) -> None:
        """`row` takes the place of the first known one, and of all that have another answer."""
        free = [old for old in known if old.number not in self._replaced]
        first = next((old for old in free if old.number not in self._twins), None)
        if first and _is_stale(row.example, first.example):
            self._twins[first.number] = row
            return
        outdated = [old for old in known if old is first or not agree([old.example, row.example])]
        example = row.example
        if row.fields is not None:
            example = replace(example, answers=example.answers or known[0].example.answers)
            example = corrected(example, [old.example for old in outdated if _is_about(row, old)])
        if first and not keeps_id:
            example = replace(example, id=first.example.id)
        self._replaced.update(old.number for old in outdated if old is not first)
        if first and _is_as(first, replace(row, example=example)):
            self._twins[first.number] = row
            return
        self._spool.update(replace(row, example=example))
        if first is None:
            self._growth.added += 1
            return
        self._replaced.add(first.number)
        self._growth.replaced += 1
        self._growth.reasons_removed += bool(
            first.example.explanations and not example.explanations
        )
        self._growth.reasons_kept += bool(row.example.model_explanation and example.explanations)
        if first.split != "train" and not agree([first.example, example]):
            self._growth.held_out_changed += 1
        if row.split != first.split:
            self._growth.moved += 1
            if row.fields is not None and "split" not in row.fields:
                self._moved_by_a_name = row.origin

    def _asking_the_same(self, row: Held) -> list[Held]:
        if row.fields is None:  # A published dataset may ask the same under two ids.
            return []
        condition = f"{_OF_THE_PICTURE} AND asked = ?"
        return self._spool.held("earlier", condition, row.digest, asked_by(row.example))

    def _with_question(self, row: Held) -> list[Held]:
        """The earlier rows with this picture and question, if they all ask the same."""
        if row.fields is None:
            return []
        condition = f"{_OF_THE_PICTURE} AND json_extract(body, '$.question') = ?"
        values = (row.digest, row.example.question)
        query = f"SELECT DISTINCT asked FROM earlier WHERE {condition} LIMIT 2"
        is_clear = len(self._spool.database.execute(query, values).fetchall()) == 1
        return self._spool.held("earlier", condition, *values) if is_clear else []

    def _with_id(self, row: Held) -> list[Held]:
        """Ids may start again in each split."""
        found = self._spool.held("earlier", "coalesce(alias, id) = ?", row.example.id)
        in_split = [old for old in found if row.split in (UNSPLIT, old.split)]
        same_photo = [old for old in (*in_split, *found) if old.photo == row.photo]
        asking_it = [old for old in same_photo if _is_about(row, old)]
        if asking_it or not in_split or row.fields is None:
            return (asking_it or in_split)[:1]
        old = next((each for each in in_split if each in same_photo), in_split[0])
        pair = f"{row.origin} and {old.origin}"
        if old in same_photo:
            self._new_questions.append(pair)
        else:
            self._new_pictures.append(pair)
            if len(in_split) > 1 or old.example.question != row.example.question:
                self._refuse_ids()
        return [old]

    def _refuse_ids(self) -> None:
        if not self._may_lose:
            raise OfaxError(
                "The ids seem to start again. These rows have one id, and another picture or "
                f"question:{abridge([*self._new_pictures, *self._new_questions], 3)}\nIf the rows "
                "are new, give them new ids, or give --ignore-column for the ids' column. If they "
                "take the old ones' places, also give --replace."
            )


def _is_stale(new: Example, old: Example) -> bool:
    """A decision that the shards have taken before, or that is older than one they have."""
    decided, taken = (str(each.columns.get(REVIEWED_AT) or "") for each in (new, old))
    return bool(decided) and decided <= taken


def _is_about(row: Held, old: Held) -> bool:
    """Whether the old row's reasons and choices can serve the new one."""
    return old.photo == row.photo and is_reworded(old.example.question, row.example.question)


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
            f"{' | '.join(old.choices):.500}. Spell it out, or give the table a column choices."
        )
    return replace(example, answers=answers)


def _is_as(old: Held, new: Held) -> bool:
    same_cells = old.example.columns == new.example.columns
    return (old.example, old.digest, old.split) == (
        new.example,
        new.digest,
        new.split,
    ) and same_cells
