"""A dataset's leaks, repeats, conflicts, skew, stock explanations, cut prompts."""

import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from ofax.common.console import progress
from ofax.common.copies import CopyFinder
from ofax.common.images import check_and_shrink
from ofax.common.threads import ordered_map, usable_cores
from ofax.models.ofa.config import MAX_POSITIONS, SIZES, authors_conventions
from ofax.models.ofa.processor import OfaProcessor
from ofax.models.ofa.tokenizer import new_tokenizer
from ofax.records import Example
from ofax.tasks import get_task

Place = tuple[str, str]
"""A task and a split."""


@dataclass
class _Tally:
    """One split of one task."""

    rows: int = 0
    answers: Counter[str] = field(default_factory=Counter)
    explanations: defaultdict[str, Counter[str]] = field(
        default_factory=lambda: defaultdict(Counter)
    )
    duplicates: list[list[str]] = field(default_factory=list)
    conflicts: list[list[str]] = field(default_factory=list)
    cut: Counter[str] = field(default_factory=Counter)

    def add(self, examples: list[Example]) -> None:
        """`examples` are all those about one picture."""
        same_question: dict[object, list[Example]] = defaultdict(list)
        for example in examples:
            self.rows += 1
            self.answers[example.best_answer] += 1
            for text in {plain_words(text) for text in example.explanations}:
                self.explanations[text][example.best_answer] += 1
            boxes = tuple(example.boxes.items())
            asked = (plain_words(example.question), example.choices, boxes, example.context)
            same_question[asked].append(example)
        for group in same_question.values():
            if len(group) > 1:
                answers = {example.best_answer for example in group}
                kind = self.conflicts if len(answers) > 1 else self.duplicates
                kind.append([example.id for example in group])

    def summary(self) -> dict[str, Any]:
        top, count = self.answers.most_common(1)[0]
        limit = 0.5 if len(self.answers) > 2 else 0.75
        # Three standard errors, so that a small split is not flagged by chance.
        margin = 3 * (limit * (1 - limit) / self.rows) ** 0.5
        is_skewed = count / self.rows - margin > limit
        ranked = sorted(self.explanations.items(), key=lambda pair: -pair[1].total())
        return {
            "rows": self.rows,
            "answers": {answer: 100 * n / self.rows for answer, n in self.answers.most_common(10)},
            "skewed_to": top if is_skewed else None,
            "commonest_explanations": {text: uses.total() for text, uses in ranked[:5]},
            "stock_explanations": {
                text: uses.total() for text, uses in ranked if is_stock(uses, self.rows)
            },
            "duplicates": self.duplicates,
            "conflicts": self.conflicts,
            "prompts_cut": self.cut["ours"],
            "prompts_cut_by_the_authors": self.cut["authors"],
        }


def is_stock(uses: Counter[str], rows: int) -> bool:
    """Common, and given for several answers, so that it explains none of them.

    `uses` counts a text's rows by their answer.
    """
    return uses.total() >= max(5, rows / 100) and max(uses.values()) <= 0.8 * uses.total()


def plain_words(text: str) -> str:
    return " ".join(text.lower().split()).rstrip(".?! ")


class _Lengths:
    """Whether OFA-large would cut a prompt, under our conventions and under the authors'."""

    def __init__(self) -> None:
        large, tokenizer = SIZES["large"], new_tokenizer(SIZES["large"].vocabulary)
        self._ours = OfaProcessor(large, tokenizer)
        self._authors = OfaProcessor(
            large.replace(conventions=authors_conventions("combined", "large")), tokenizer
        )

    def cut_by(self, example: Example) -> list[str]:
        prompt = get_task(example.task).prompt(example)
        long = len(prompt.text) > 100 and len(self._ours.source(prompt, (1, 1))) + 2 > MAX_POSITIONS
        cuts = {"ours": long, "authors": self._authors.cuts_words(prompt)}
        return [whose for whose, is_cut in cuts.items() if is_cut]


class _Pictures:
    """Every distinct picture, and the rows that show it in each task and split."""

    def __init__(self) -> None:
        self._finder = CopyFinder()
        self._rows: dict[bytes, dict[Place, list[str]]] = {}

    def add(self, data: bytes, thumbnail: bytes, place: Place, ids: list[str]) -> None:
        digest = hashlib.sha256(data).digest()
        if digest not in self._rows:
            self._finder.add(thumbnail)
        self._rows.setdefault(digest, {}).setdefault(place, []).extend(ids)

    def leaks(self) -> list[dict[str, Any]]:
        """One for each photo and each two places that show it."""
        photos: dict[int, list[dict[Place, list[str]]]] = defaultdict(list)
        for photo, rows in zip(self._finder.photos(), self._rows.values(), strict=True):
            photos[photo].append(rows)
        leaks = []
        for copies in photos.values():
            places = dict.fromkeys(place for copy in copies for place in copy)
            for pair in itertools.combinations(places, 2):
                exact = any(set(pair) <= copy.keys() for copy in copies)
                leaks.append({"exact": exact, "places": [_shown_in(p, copies) for p in pair]})
        return leaks

    def close(self) -> None:
        self._finder.close()


def _shown_in(place: Place, copies: list[dict[Place, list[str]]]) -> dict[str, Any]:
    ids = [row_id for copy in copies for row_id in copy.get(place, ())]
    return {"task": place[0], "split": place[1], "ids": ids}


def _with_thumbnails(group: list[Example]) -> tuple[list[Example], list[bytes]]:
    return group, [check_and_shrink(data, "The image")[1].pixels for data in group[0].pictures]


def audit_data(splits: Mapping[Place, Iterable[Example]]) -> dict[str, Any]:
    """Each split's examples come with those of one picture together, as shards hold them."""
    tallies = {place: _Tally() for place in splits}
    lengths = _Lengths()
    threads = min(usable_cores(), 16)
    with (
        closing(_Pictures()) as pictures,
        progress("auditing", unit=" examples", leave=False) as bar,
    ):
        for place, examples in splits.items():
            groups = (list(group) for _, group in itertools.groupby(examples, lambda e: e.pictures))
            for group, thumbnails in ordered_map(_with_thumbnails, groups, threads, 4 * threads):
                tallies[place].add(group)
                tallies[place].cut.update(
                    who for example in group for who in lengths.cut_by(example)
                )
                for data, thumbnail in zip(group[0].pictures, thumbnails, strict=True):
                    pictures.add(data, thumbnail, place, [example.id for example in group])
                bar.update(len(group))
        leaks = pictures.leaks()
    tasks: dict[str, dict[str, Any]] = defaultdict(dict)
    for (task, split), tally in tallies.items():
        tasks[task][split] = tally.summary()
    return {"findings": _findings(tasks, leaks), "leaks": leaks, "tasks": dict(tasks)}


def _findings(tasks: Mapping[str, Mapping[str, Any]], leaks: list[dict[str, Any]]) -> list[str]:
    between: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for leak in leaks:
        places = " and ".join(f"{place['task']} {place['split']}" for place in leak["places"])
        between[places].append(leak)
    findings = [
        f"{places} share {len(found)} picture(s), {sum(leak['exact'] for leak in found)} exactly; "
        f"see {' and '.join(place['ids'][0] for place in found[0]['places'])}."
        for places, found in between.items()
    ]
    for task, splits in tasks.items():
        for split, found in splits.items():
            notes = [
                f"{len(groups)} question(s) stand twice, with {how} answers; see {groups[0][0]}."
                for how, groups in (
                    ("the same", found["duplicates"]),
                    ("different", found["conflicts"]),
                )
                if groups
            ]
            if (top := found["skewed_to"]) is not None:
                notes.append(f"{found['answers'][top]:.0f}% of the answers are {top!r}.")
            notes += [
                f"{n} rows, with different answers, say {text!r}."
                for text, n in found["stock_explanations"].items()
            ]
            if found["prompts_cut"]:
                notes.append(
                    f"{found['prompts_cut']} prompt(s) exceed OFA's {MAX_POSITIONS:,} tokens."
                )
            findings += [f"{task} {split}: {note}" for note in notes]
    return findings


def rows_to_exclude(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Training rows whose picture is held out somewhere, that conflict, or that repeat another."""
    rows = set()
    for leak in result["leaks"]:
        trained = [place for place in leak["places"] if place["split"] == "train"]
        if len(trained) == 1:
            rows |= {(trained[0]["task"], row_id) for row_id in trained[0]["ids"]}
    for task, splits in result["tasks"].items():
        train = splits.get("train", {"conflicts": [], "duplicates": []})
        groups = [*train["conflicts"], *(group[1:] for group in train["duplicates"])]
        rows |= {(task, row_id) for group in groups for row_id in group}
    return sorted(rows)
