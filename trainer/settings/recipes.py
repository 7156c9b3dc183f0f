"""The defaults that depend on the task: the paper's, and the demo's."""

from typing import Any

from ofax.tasks import task_names

_PAPER_BATCH_SIZES = {"vqax": 16, "esnlive": 128, "vcr": 64, "combined": 128}

DEMO = {
    "model": "nano",
    "max_steps": 600,
    "batch_size": 32,
    "lr": 1.5e-3,
    "warmup_steps": 60,
    "dropout": 0.0,
    "drop_path": 0.0,
    "precision": "fp32",
    "eval_every": 200,
    "save_every": 200,
    "workers": 0,
    "test": True,
}
"""The defaults when there is no --data."""


def paper_recipe(task: str) -> dict[str, Any]:
    like_one_task = 16 if len(task_names(task)) == 1 else 128
    return {
        "batch_size": _PAPER_BATCH_SIZES.get(task, like_one_task),
        "drop_path": 0.2 if task == "vqax" else 0.1,
    }
