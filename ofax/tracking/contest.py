"""Whether a model is better than the one that holds an alias. Both are known by their tags."""

import json
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ofax.errors import OfaxError
from ofax.tasks import task_names
from ofax.verdict import guesses_in

Tags = Mapping[str, str]
Validate = Callable[[Path], Tags]
"""Gives a model folder's `validation_tags`, on the present val rows."""

AHEAD = "val/ahead_of_guessing"
"""The tag that lists those tasks. A version without it is taken to be ahead in all."""


def validation_tags(validation: Mapping[str, Any], splits: Mapping[str, str]) -> dict[str, str]:
    """`splits` has the fingerprints."""
    data = {
        task: splits[f"{task}/val"]
        + (f", a sample of {result['examples']}" if "sampled_from" in result else "")
        for task, result in validation["tasks"].items()
    }
    tags = {
        "val/score": repr(validation["score"]),
        "val/criterion": validation["criterion"],
        "val/data": json.dumps(data, sort_keys=True),
    }
    if guesses := guesses_in(validation["tasks"]):
        tags[AHEAD] = json.dumps([task for task in guesses if guesses[task]["ahead"]])
    return tags


def contest(
    folder: Path,
    ours: Tags,
    holder: AbstractContextManager[Path | None],
    theirs: Tags,
    validate: Validate,
) -> tuple[bool, str]:
    """Whether ours wins, and why. The holder's folder is opened only if it must be scored again."""
    trained = task_names(theirs["task"]) if "task" in theirs else ()
    judged = json.loads(theirs["val/data"]) if "val/data" in theirs else trained
    if lacking := [task for task in judged if task not in json.loads(ours["val/data"])]:
        return False, f"it answers {', '.join(lacking)}, and this one was not validated there"
    if _are_comparable(ours, theirs):
        return _outcome(ours, theirs, "its validation score is")
    try:
        with holder as held:
            assert held
            theirs = validate(held)
        if not _are_comparable(ours, theirs):  # The rows have changed since ours was trained, too.
            ours = validate(folder)
    except OfaxError as error:
        raise OfaxError(
            f"The alias stays, since its holder cannot be scored on this run's val rows: {error}"
        ) from None
    return _outcome(ours, theirs, "scored again on this run's val rows, its score is")


def _are_comparable(ours: Tags, theirs: Tags) -> bool:
    return all(theirs.get(tag) == ours[tag] for tag in ("val/data", "val/criterion"))


def _outcome(ours: Tags, theirs: Tags, opening: str) -> tuple[bool, str]:
    led, leads = (json.loads(tags.get(AHEAD, tags["val/data"])) for tags in (theirs, ours))
    if lost := [task for task in led if task not in leads]:
        verb = "beats" if AHEAD in theirs else "may beat"
        return False, f"it {verb} guessing at {', '.join(lost)}, and this one is not shown to"
    mine, other = float(ours["val/score"]), float(theirs["val/score"])
    relation = "below" if mine > other else "and not below"
    figures = f"{other:.2f}, {relation} this one's {mine:.2f} ({ours['val/criterion']})"
    return mine > other, f"{opening} {figures}"
