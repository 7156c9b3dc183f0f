"""An evaluation's folder, and the settings that its predictions were made with."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

from ofax.common.files import read_versioned
from ofax.common.text import read_stored_object
from ofax.evaluation.predictions import PREDICTIONS
from ofax.results import Scores

FORMAT_VERSION = 1
SETTINGS = "evaluation.json"
SCORES = "scores.json"
PARTS = ".parts"
"""Holds the predictions so far, until all are there."""
_UNRECORDED = {"max_new_tokens": 200}
"""What a folder without these settings was made with."""


def read_scores(path: Path) -> Scores:
    return cast(Scores, read_versioned(path, FORMAT_VERSION))


def split_of(out: Path) -> str | None:
    is_scored = (out / SETTINGS).exists() and (out / SCORES).exists()
    return read_stored_object(out / SCORES).get("split") if is_scored else None


def rows_scored(out: Path, task: str) -> int:
    """How many of a task's rows had right answers when the evaluation was made."""
    tasks = read_scores(out / SCORES)["tasks"] if split_of(out) else {}
    return tasks[task]["rows"] if task in tasks else 0


def made_with(out: Path) -> dict[str, Any]:
    """The settings that a folder's predictions come from. Empty if they are unknown."""
    if not (out / SETTINGS).exists():
        return {}
    return {**_UNRECORDED, **read_versioned(out / SETTINGS, FORMAT_VERSION)}


def limit_of(outs: Iterable[Path]) -> int | None:
    """The --limit under which any of these evaluations was made."""
    return next(filter(None, (made_with(out).get("limit") for out in outs)), None)


def looks_at(out: Path | None) -> int:
    """The validations to allow for, if these same rows chose the model that was evaluated."""
    return int(made_with(out).get("looks", 1)) if out else 1


def differences(out: Path, settings: Mapping[str, Any]) -> list[str]:
    """In what the predictions in `out`, if it has any, differ from those that `settings` give."""
    before = made_with(out)
    if (out / SCORES).exists():
        read_scores(out / SCORES)  # A later release's is not to be overwritten.
    if not ((out / PREDICTIONS).exists() or (out / PARTS).exists()):
        return []
    return [name for name, value in settings.items() if before.get(name) != value]
