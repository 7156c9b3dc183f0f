"""Takes the right answers, the references and the user's columns from the shards."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from ofax.errors import OfaxError, abridge
from ofax.evaluation.reading.matching import letters, matches
from ofax.evaluation.rows import Row, make_row
from ofax.records import Example, Prediction, rescaled

Scan = Callable[[Callable[[Example], bool]], Iterable[tuple[str, Example]]]
"""Gives every example of the data, with its split. Those that pass the test have their pictures."""


class Join:
    """Some rows, as the data has them."""

    def __init__(self, rows: Sequence[Row], scan: Scan, split: str | None) -> None:
        """Where a row fits several splits, its own wins, or else `split`."""
        ids = {row.id for row in rows}
        questions = {letters(row.example.question) for row in rows}

        def wanted(example: Example) -> bool:
            return example.id in ids or letters(example.question) in questions

        known = []
        self._labelled: Counter[tuple[str, str | None]] = Counter()
        for name, example in scan(wanted):
            self._labelled[example.task, name] += bool(example.answers)
            if wanted(example):
                known.append(replace(make_row(example, Prediction(example.id)), split=name))
        found = list(matches(rows, known))
        fits = Counter(place for _, fitting in found for place in set(map(_place, fitting)))
        self.unknown = [row for alike, fitting in found if not fitting for row in alike]
        self.rows: list[Row] = []
        for alike, fitting in found:
            if fitting:
                fitting = [each for each in fitting if each.split == split] or fitting
                self.rows += _joined(alike, _in_one_split(alike[0], fitting, fits))

    def all_rows(self) -> list[Row]:
        if self.unknown:
            raise OfaxError(
                f"The data lacks {len(self.unknown):,} of the rows. Check --data and --task, or "
                "leave out --data if the file has its own right answers."
                + abridge([row.origin for row in self.unknown])
            )
        return self.rows

    def absent(self, rows: Sequence[Row]) -> int:
        """How many labelled rows of their splits `rows` lack."""
        whole = sum(self._labelled[place] for place in set(map(_place, rows)))
        return whole - sum(bool(row.example.answers) for row in rows)


def _place(row: Row) -> tuple[str, str | None]:
    return row.task, row.split


def _in_one_split(row: Row, fitting: list[Row], fits: Counter[tuple[str, str | None]]) -> list[Row]:
    """Ids may start again in each split. Then it is the one that most of the rows fit."""
    most = max(fits[_place(each)] for each in fitting)
    best = [each for each in fitting if fits[_place(each)] == most]
    if len({(_place(each), each.picture) for each in best}) > 1:
        raise OfaxError(f"{row.origin} fits several rows of the data. Give --task and --split.")
    return best


def _joined(alike: Sequence[Row], fitting: Sequence[Row]) -> Iterable[Row]:
    """Where the data asks one question twice, so may the results. Any further row counts once."""
    for row in alike[len(fitting) :]:
        if row.said.answer != alike[0].said.answer:
            raise OfaxError(f"{row.origin} answers {alike[0].origin} again. Keep only one.")
    for row, known in zip(alike, fitting, strict=False):
        example = replace(known.example, columns={**row.example.columns, **known.example.columns})
        said = replace(row.said, id=known.id)
        if said.evidence and row.example.canvas and example.canvas:
            evidence = rescaled(said.evidence, row.example.canvas, example.canvas)
            said = replace(said, evidence=evidence)
        yield replace(known, example=example, said=said, decoding=row.decoding, origin=row.origin)
