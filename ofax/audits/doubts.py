"""labels.json: a task's rows, the most doubtful label first."""

from pathlib import Path
from typing import NotRequired, TypedDict, cast

from ofax.common.files import read_versioned
from ofax.errors import OfaxError
from ofax.results import Guess

FORMAT_VERSION = 1
LIST = "labels.json"


class Doubt(TypedDict):
    id: str
    split: str
    file: str
    question: str
    answer: str
    probability: float
    """Of its answer, under a model that has not trained on its picture."""
    likelier: str
    """That model's own answer, which is the row's where it agrees."""
    likelier_probability: float
    margin: float
    """By how much its answer leads the likeliest other one."""
    too_weak: bool
    """At its question the models do not beat guessing, so its margin tells nothing."""
    explanation: NotRequired[str]
    """For the likelier answer, as is `evidence`."""
    evidence: NotRequired[dict[str, list[list[float]]]]


class DoubtfulLabels(TypedDict):
    format_version: int
    task: str
    data: str
    out: str
    identity: str
    """A hash of all that decides the list."""
    folds: int
    guess: Guess | None
    too_weak: bool
    """For every row."""
    conclusion: str
    rows: list[Doubt]


def is_disputed(doubt: Doubt) -> bool:
    return doubt["margin"] < 0 and not doubt["too_weak"]


def is_list(path: Path) -> bool:
    return path.is_dir() or path.name == LIST


def read_list(path: Path) -> DoubtfulLabels:
    file = path / LIST if path.is_dir() else path
    if not file.is_file():
        raise OfaxError(f"{path} has no {LIST}. Give the --out of a finished `ofax audit labels`.")
    return cast(DoubtfulLabels, read_versioned(file, FORMAT_VERSION))
