"""Gives each of a user's rows a split, so that nothing that is held out is trained on.

The unit is a *view*: the photos that a row shows. Views that share a photo, or a chat, are linked
into a *group*, and a group is never divided.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from ofax.common.copies import components
from ofax.errors import OfaxError
from ofax.readers.rows import UNSPLIT
from ofax.records import SPLITS
from sharding.spool import Spool

HELD_OUT = ("val", "test")
ENOUGH_PICTURES = 20
"""A val or test split that has so many takes no new ones from --add."""
_OF_ROWS = "FROM rows JOIN images ON image = name"


def most_held_out(splits: Iterable[str]) -> str:
    return max(splits, key=[UNSPLIT, *SPLITS].index, default=UNSPLIT)


def _least_held_out(splits: Iterable[str]) -> str:
    """What has been trained on stays in train."""
    return min(splits, key=SPLITS.index, default=UNSPLIT)


class Links:
    """Which views belong together."""

    def __init__(self, spool: Spool) -> None:
        execute = spool.database.execute
        self.sizes: dict[str, int] = dict(
            execute(f"SELECT photo, count(DISTINCT sha256) {_OF_ROWS} GROUP BY 1 ORDER BY 1")
        )
        """How many different files, or sets of files, each view stands for."""
        query = f"SELECT DISTINCT chat, photo {_OF_ROWS} WHERE chat NOT NULL ORDER BY 1"
        self._chats = [
            [view for _, view in turns]
            for _, turns in itertools.groupby(execute(query), lambda pair: pair[0])
        ]
        self._references: set[str] = set()
        self.groups = self._grouped()
        if len(self.sizes) > 2 and (
            len(self.groups) < 3 or max(map(len, self.groups)) > len(self.sizes) / 2
        ):
            uses = Counter(photo for view in self.sizes for photo in set(view.split("+")))
            often = max(len(self.sizes) / 10, 2)
            self._references = {photo for photo, count in uses.items() if count > often}
            self.groups = self._grouped()

    def photos(self, view: str) -> list[str]:
        """Without a reference: a picture that so many rows show that it cannot be held out."""
        return [photo for photo in view.split("+") if photo not in self._references] or [view]

    def _grouped(self) -> list[list[str]]:
        views = list(self.sizes)
        places = {view: place for place, view in enumerate(views)}
        first_with: dict[str, int] = {}
        links = [
            (place, first_with.setdefault(photo, place))
            for place, view in enumerate(views)
            for photo in self.photos(view)
        ]
        links += [(places[chat[0]], places[view]) for chat in self._chats for view in chat[1:]]
        groups: dict[int, list[str]] = defaultdict(list)
        for view, number in zip(views, components(len(views), links), strict=True):
            groups[number].append(view)
        return list(groups.values())


@dataclass(frozen=True)
class _Placed:
    """The splits in which each photo stands."""

    splits: Mapping[str, set[str]]
    links: Links

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, str]], links: Links) -> "_Placed":
        splits = defaultdict(set)
        for view, split in pairs:
            for photo in links.photos(view):
                splits[photo].add(split)
        return cls(splits, links)

    def leaks(self) -> bool:
        """Whether over a tenth of the held-out photos are in train. Such splits are drawn anew."""
        held_out = [splits for splits in self.splits.values() if splits - {"train"}]
        return sum("train" in splits for splits in held_out) > len(held_out) / 10

    def split_of(self, view: str) -> str:
        """A photo that is only held out stays so, and takes the others of its view along."""
        each = (_least_held_out(self.splits.get(photo, ())) for photo in self.links.photos(view))
        return most_held_out(each)


def divide(
    spool: Spool, links: Links, earlier: Sequence[tuple[str, str, str]], *, adding: bool
) -> int:
    """Places the rows that have no split. `earlier` gives the digest, view and split of the rows
    that the task had. Returns how many pictures kept their split from there.
    """
    execute = spool.database.execute
    new_rows = f"SELECT DISTINCT photo, split {_OF_ROWS} WHERE NOT untouched"
    stated_pairs = execute(f"{new_rows} AND split != ?", (UNSPLIT,)).fetchall()
    unsplit = {view for view, _ in execute(f"{new_rows} AND split = ?", (UNSPLIT,))}
    stated = _Placed.of(stated_pairs, links)
    known = _Placed.of(((view, split) for _, view, split in earlier), links)
    if not adding and known.leaks():
        earlier = []
        known = _Placed({}, links)
    exact: dict[str, str] = {}
    for digest, _, split in earlier:
        exact[digest] = _least_held_out([split, exact.get(digest, split)])

    splits: dict[str, str] = {}
    free = []
    for group in links.groups:
        own = {view: stated.split_of(view) or known.split_of(view) for view in group}
        if of_group := _least_held_out(filter(None, own.values())):
            splits |= {view: split or of_group for view, split in own.items()}
        else:
            free.append(group)
    filled = Counter[str]()
    for view, split in splits.items():
        filled[split] += links.sizes[view]
    if adding:
        closed = {name for name in HELD_OUT if filled[name] >= ENOUGH_PICTURES}
    else:
        closed = {split for _, split in stated_pairs}
    splits |= _draw(free, links.sizes, filled, closed)
    if len(unsplit) >= 10 and not filled and len(links.groups) < 3:
        raise OfaxError(
            "Nearly all rows are linked by pictures that they share, so none can be held out. Give "
            "them a column split, or give --split train to hold out nothing."
        )

    def drawn(view: str, digest: str) -> str:
        return stated.split_of(view) or exact.get(digest) or splits[view]

    def kept(view: str, split: str) -> str:
        return most_held_out([split, known.split_of(view)])

    spool.database.create_function("drawn", 2, drawn)
    spool.database.create_function("kept", 2, kept)
    update = "UPDATE rows SET split = {} FROM images WHERE image = name AND {}"
    if adding:  # A file's name must not take a test photo to train.
        execute(update.format("kept(photo, split)", "NOT untouched AND split != ''"))
    execute(update.format("drawn(photo, sha256)", "split = ''"))
    return sum(links.sizes[view] for view in unsplit if known.split_of(view) == splits[view])


def _draw(
    groups: list[list[str]], sizes: Mapping[str, int], filled: Counter[str], closed: set[str]
) -> dict[str, str]:
    """Val and test each get a tenth of the pictures, in the order of their checksums."""

    def size(group: list[str]) -> int:
        return sum(map(sizes.__getitem__, group))

    new = sum(map(size, groups))
    tenth = max(round((new + filled.total()) / 10), len(groups) + filled.total() >= 3)
    splits: dict[str, str] = {}
    for name in (name for name in HELD_OUT if name not in closed):
        lacking = min(tenth - filled[name], math.ceil(new / 10))
        waiting = [group for group in groups if group[0] not in splits]
        taken = []
        for group in waiting:
            if size(group) <= lacking:
                taken.append(group)
                lacking -= size(group)
        if lacking > 0 and not (taken or filled[name]) and len(waiting) > 1:
            taken = [min(waiting, key=size)]
        splits |= {view: name for group in taken for view in group}
    return {view: splits.get(view, "train") for group in groups for view in group}


def mark_shared_pictures(spool: Spool, links: Links) -> dict[str, int]:
    """Marks the held-out rows whose picture is in train, and counts those pictures by split."""
    query = f"SELECT DISTINCT photo {_OF_ROWS} WHERE split = 'train'"
    trained = {photo for (view,) in spool.database.execute(query) for photo in view.split("+")}
    shared = defaultdict(set)
    for row in spool.each("rows", "split != 'train'"):
        is_shared = not trained.isdisjoint(links.photos(row.photo))
        if is_shared:
            shared[row.split].add(row.digest)
        if is_shared != row.example.picture_in_train:
            spool.update(replace(row, example=replace(row.example, picture_in_train=is_shared)))
    return {split: len(shared[split]) for split in HELD_OUT if split in shared}
