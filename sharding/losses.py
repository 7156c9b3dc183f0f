"""Keeps a new table from taking away rows that a task holds, unless the user has said so."""

from collections import Counter

from ofax.errors import OfaxError, abridge
from ofax.readers import PUBLISHED
from sharding.agreement import agree
from sharding.growth import is_reworded
from sharding.spool import Held, Spool, asked_by

_ASKING_THE_SAME = "image IN (SELECT name FROM images WHERE photo = ?) AND asked = ?"


def refuse_loss(spool: Spool, folder: object) -> int:
    """No held-out row may go, nor one from --add, nor over a tenth. Returns how many go."""
    spool.index("rows")
    lost = Counter[str]()
    examples = {}
    for old in spool.each("earlier"):
        if not any(_carries_on(new, old) for new in _successors(spool, old)):
            kind = "that --add brought" if old.example.added else f"of {old.split}"
            lost[kind] += 1
            examples[kind] = old.example.id
    total = spool.count("earlier")
    if lost.keys() - {"of train"} or lost.total() > total / 10:
        counts = [f"{count:,} {kind}, such as {examples[kind]}" for kind, count in lost.items()]
        raise OfaxError(
            f"{folder} holds {total:,} rows, and {lost.total():,} of them would go, or lose their "
            f"split, answer, reason or boxes:{abridge(counts)}\nTo keep them and add the new "
            "rows, give --add. To let them go, give --replace."
        )
    return lost.total()


def _successors(spool: Spool, old: Held) -> list[Held]:
    by_id = spool.held("rows", "coalesce(alias, id) = ?", old.example.id)
    if spool.task not in PUBLISHED:
        by_id = [
            new
            for new in by_id
            if new.photo == old.photo and is_reworded(new.example.question, old.example.question)
        ]
    return by_id + spool.held("rows", _ASKING_THE_SAME, old.photo, asked_by(old.example))


def _carries_on(new: Held, old: Held) -> bool:
    """A corrected answer is no loss, unless it undoes a correction."""
    if old.split != "train" and new.split not in (old.split, "test"):
        return False
    if old.example.answers and not new.example.answers:
        return False
    if not agree([old.example, new.example]):
        return not old.example.added
    if new.example.evidence is None and old.example.evidence is not None:
        return False
    return bool(new.example.explanations or not old.example.explanations)
