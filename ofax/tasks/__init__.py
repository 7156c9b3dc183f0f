"""The tasks, by name."""

from ofax.errors import OfaxError
from ofax.tasks.base import Task
from ofax.tasks.esnlive import ESnliVe
from ofax.tasks.vcr import Vcr
from ofax.tasks.vqax import VqaX

TASKS: dict[str, Task] = {task.name: task for task in (VqaX(), ESnliVe(), Vcr())}

COMBINED = ("vqax", "esnlive", "vcr")
"""The paper's e-ViL-combined. It does not grow when a task is added."""


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise OfaxError(f"There is no task {name!r}. Choose from {', '.join(TASKS)}.")
    return TASKS[name]


def task_names(selection: str) -> tuple[str, ...]:
    """The tasks that a `--task` value stands for."""
    if selection == "combined":
        return COMBINED
    if selection not in TASKS:
        raise OfaxError(
            f"There is no task {selection!r}. Choose from {', '.join(TASKS)} or combined."
        )
    return (selection,)
