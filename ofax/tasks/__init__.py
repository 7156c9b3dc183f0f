"""The tasks, by name. A name that is not built in is a task of the user's own."""

import re

from ofax.errors import OfaxError
from ofax.tasks.base import Task
from ofax.tasks.esnlive import ESnliVe
from ofax.tasks.general import General
from ofax.tasks.own import Own
from ofax.tasks.vcr import Vcr
from ofax.tasks.vqax import VqaX

TASKS: dict[str, Task] = {
    task.name: task
    for task in (VqaX(), ESnliVe(), Vcr(), *map(General, ("aokvqa", "aokvqa-direct", "actx")))
}

COMBINED = ("vqax", "esnlive", "vcr")
"""The paper's e-ViL-combined. It does not grow when a task is added."""

NAME = re.compile(r"[a-z][a-z0-9_-]{0,63}")


def get_task(name: str) -> Task:
    if name in ("combined", "mean") or not NAME.fullmatch(name):
        raise OfaxError(
            f"There is no task {name!r}. Choose from {', '.join(TASKS)}, or name your own with "
            "lower-case letters, digits, '-' and '_'."
        )
    return rules_of(name)


def rules_of(name: str) -> Task:
    """For any name at all, as another program's results may have."""
    return TASKS.get(name) or Own(name)


def task_names(selection: str) -> tuple[str, ...]:
    """The tasks that a `--task` value, such as `combined,mine`, stands for."""
    words = (word.strip() for word in selection.lower().split(","))
    names = [name for word in words for name in (COMBINED if word == "combined" else [word])]
    return tuple(dict.fromkeys(get_task(name).name for name in names))
