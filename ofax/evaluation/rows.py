"""What is scored: a prediction, beside the example that it answers."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from ofax.readers.reviewed import OUTDATED_ANSWER, saw_the_model
from ofax.records import Box, Example, Prediction
from ofax.results import Flattering, Templates
from ofax.tasks import rules_of
from ofax.tasks.base import Task
from ofax.tasks.sameness import told_apart_by_case

_MOST_TEMPLATES = 40


@dataclass(frozen=True)
class Row:
    example: Example
    """Without its pictures, and with its explanations as outputs are scored against them."""
    said: Prediction
    picture: str | None = None
    """The hash of the example's pictures."""
    decoding: str | None = None
    """In words, if it was not greedy."""
    majority_answer: str | None = None
    guess: str | None = field(default=None, compare=False)
    """The answer that its task's training rows suggest, if those are known."""
    guessed_box: Box | None = field(default=None, compare=False)
    """Their mean box, in fractions of the picture."""
    split: str | None = field(default=None, compare=False)
    origin: str = field(default="", compare=False)
    """Its file and line."""
    told_apart: frozenset[str] = field(default=frozenset(), compare=False)
    """Its task's answers whose letter case counts. `by_task` finds them."""

    @property
    def id(self) -> str:
        return self.example.id

    @property
    def task(self) -> str:
        return self.example.task

    @property
    def rules(self) -> Task:
        return rules_of(self.task)

    @property
    def labelled(self) -> bool:
        """Whether its answer is scored. In VQA-X, a row without an accepted one counts as wrong."""
        return bool(self.example.answers) or self.rules.published

    @property
    def credit(self) -> float:
        return self.rules.credit(self.said.answer, self.example, self.told_apart)

    @property
    def references(self) -> list[str]:
        """As the metrics see them."""
        texts = list(map(self.rules.as_scored, self.example.explanations))
        return texts if self.rules.published else list(filter(None, texts))

    @property
    def group(self) -> str:
        """Names its picture. Where a file does not, the ids of two datasets do."""
        if self.picture or self.example.file:
            return self.picture or self.example.file
        if self.task == "vqax" and self.id.isdigit():
            return self.id[:-3]
        return self.id.partition("#")[0] if self.task == "esnlive" else self.id


Examples = Callable[[Sequence[Row]], Iterable[Example]]
"""Given some rows, the examples that they are about, with their pictures."""


@dataclass(frozen=True)
class Results:
    """One system's rows, from one run."""

    rows: Sequence[Row]
    withheld: Mapping[str, str] = field(default_factory=dict)
    """Why "accuracies", or a view, cannot be computed."""
    folders: Mapping[str, Path] = field(default_factory=dict, compare=False)
    """The evaluation that each task's rows came from, if they did. It keeps their slow scores."""
    examples: Examples = field(default=lambda _: (), compare=False)
    absent: int | None = None
    """How many rows of their split they lack, if that is known."""


def make_row(example: Example, said: Prediction, decoding: str | None = None) -> Row:
    references = tuple(map(rules_of(example.task).reference, example.explanations))
    return Row(
        dataclasses.replace(example, pictures=(), explanations=references),
        said,
        hash_of(example.pictures) if example.pictures else None,
        decoding,
        majority_answer=next(iter(example.votes), None),
    )


def hash_of(pictures: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(pictures)).hexdigest()[:16]


def by_task(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each task's rows, in the order of their ids, so that a file's order changes nothing."""
    tasks: dict[str, list[Row]] = {row.task: [] for row in rows}
    for row in sorted(rows, key=lambda row: row.id):
        tasks[row.task].append(row)
    for task, own in tasks.items():
        if told_apart := told_apart_by_case(a for row in own for a in row.example.answers):
            tasks[task] = [dataclasses.replace(row, told_apart=told_apart) for row in own]
    return tasks


def decoding_of(rows: Iterable[Row]) -> str | None:
    """How the rows were decoded, unless all were greedily."""
    kinds = {row.decoding for row in rows}
    return " or ".join(sorted(kind or "greedy" for kind in kinds)) if any(kinds) else None


def flattering(rows: Sequence[Row]) -> Flattering:
    """To add to a task's figures. A count of 0 is left out."""
    counts = {
        "pictures_in_train": len({row.group for row in rows if row.example.picture_in_train}),
        "labels_changed": sum(OUTDATED_ANSWER in row.example.columns for row in rows),
        "labels_not_blind": sum(saw_the_model(row.example) for row in rows),
    }
    return cast(Flattering, {name: count for name, count in counts.items() if count})


def templates(rows: Iterable[Row]) -> Templates:
    """The same, if a few texts make up the references. A model can then match them blind."""
    texts = [row.example.explanations[0] for row in rows if row.example.explanations]
    count = len(set(texts))
    return {"templates": count} if 0 < count <= min(_MOST_TEMPLATES, len(texts) / 3) else {}
