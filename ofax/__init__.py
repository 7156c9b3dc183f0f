"""Vision-language models that explain their answers.

    model = ofax.load("runs/demo/model")
    model.ask("photo.jpg", "What sport is this?").explanation

The names in `__all__` are the public Python surface; docs/python.md describes them.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from ofax.errors import OfaxError
from ofax.records import Example, Prediction

if TYPE_CHECKING:
    from ofax.jobs.audit import audit
    from ofax.jobs.evaluate import evaluate
    from ofax.jobs.export import export
    from ofax.jobs.label import label
    from ofax.jobs.predict import load
    from ofax.jobs.register import register
    from ofax.jobs.score import compare, score, table
    from ofax.jobs.shard import shard
    from ofax.jobs.sweep import sweep
    from ofax.jobs.train import train
    from trainer.run.result import Run

__all__ = [
    "Example",
    "OfaxError",
    "Prediction",
    "Run",
    "audit",
    "compare",
    "evaluate",
    "export",
    "label",
    "load",
    "register",
    "score",
    "shard",
    "sweep",
    "table",
    "train",
]

__version__ = "0.1.0"

_MODULES = {"Run": "train", "compare": "score", "load": "predict", "table": "score"}
"""Where a job's module in ofax.jobs has another name than the job."""

# The libraries read these when they are first imported, so this is the one side effect that
# importing ofax has. A value that the user has set wins.
for _name, _value in {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}.items():
    os.environ.setdefault(_name, _value)


def _import_job(name: str) -> Any:
    """On its first use, so that `import ofax` stays quick."""
    if name not in __all__:
        raise AttributeError(f"module 'ofax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ofax.jobs.{_MODULES.get(name, name)}"), name)


if not TYPE_CHECKING:  # mypy would take any misspelt name for one that this supplies.
    __getattr__ = _import_job


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
