"""Decides which rows the new shards hold, and in which split."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from ofax.readers import PUBLISHED
from sharding import agreement
from sharding.agreement import Conflicts
from sharding.dividing import Links, divide, mark_shared_pictures, most_held_out
from sharding.growth import Adding, Growth
from sharding.losses import refuse_loss
from sharding.spool import Held, Spool


@dataclass(frozen=True)
class Decisions:
    """What only the user can decide."""

    add: bool = False
    replace: bool = False
    conflicts: Conflicts | None = None


@dataclass
class Settled:
    dropped: Counter[str] = field(default_factory=Counter)
    conflicts: int = 0
    first_conflict: list[str] = field(default_factory=list)
    kept_splits: int = 0
    shared_pictures: dict[str, int] = field(default_factory=dict)
    growth: Growth | None = None
    respelt: dict[str, str] = field(default_factory=dict)
    gone: int = 0


def settle(spool: Spool, decisions: Decisions, folder: object) -> Settled:
    """A published dataset keeps its rows and its splits, whatever their faults."""
    settled = Settled()
    is_own = spool.task not in PUBLISHED
    query = "SELECT DISTINCT sha256, photo, split FROM earlier JOIN images ON image = name"
    earlier = spool.database.execute(query).fetchall() if is_own else []
    if is_own:
        settled.respelt = agreement.unify_answers(spool, with_earlier=decisions.add)
    _settle_conflicts(spool, decisions.conflicts if is_own else "both", settled)
    if is_own:
        spool.refuse_shared_ids()
        spool.drop_unusable_aliases()
    if decisions.add:
        settled.growth = Adding(spool, may_lose=decisions.replace)()
    if is_own:
        links = Links(spool)
        settled.kept_splits = divide(spool, links, earlier, adding=decisions.add)
        settled.dropped += _leave_out_leaks(
            spool, ("train",) if decisions.add else ("train", "val")
        )
        settled.shared_pictures = mark_shared_pictures(spool, links)
        spool.refuse_shared_ids()
    if not (decisions.add or decisions.replace) and spool.count("earlier"):
        settled.gone = refuse_loss(spool, folder)
    return settled


def _settle_conflicts(spool: Spool, decision: Conflicts | None, settled: Settled) -> None:
    groups = list(agreement.conflicts(spool))
    if not groups:
        return
    if decision is None:
        raise agreement.refuse(groups)
    if decision == "latest":
        for group in groups:
            settled.dropped["rows that a later row corrects"] += agreement.keep_latest(spool, group)
        return
    settled.conflicts = sum(map(len, groups))
    settled.first_conflict = [row.origin for row in agreement.first_two(groups[0])]


def _leave_out_leaks(spool: Spool, giving_way: Collection[str]) -> Counter[str]:
    """A question that stands in several splits stays in the one that is most held out."""
    dropped = Counter[str]()
    for group in spool.asking_the_same("photo"):
        split = most_held_out(row.split for row in group)
        held_out = [row for row in group if row.split == split]
        others = (row for row in group if row.split != split and row.split in giving_way)
        leaks = [row for row in others if any(_is_twin(row, each) for each in held_out)]
        spool.remove("rows", leaks)
        dropped.update(f"{row.split} rows that also stand in {split}" for row in leaks)
    return dropped


def _is_twin(row: Held, other: Held) -> bool:
    """Pictures that look alike and have one size may differ in small print, as forms do."""
    is_resized = row.pixels != other.pixels and agreement.agree([row.example, other.example])
    return row.digest == other.digest or is_resized
