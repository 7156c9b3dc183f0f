"""Vision-language models that explain their answers.

    model = ofax.load("runs/demo/model")
    model.ask("photo.jpg", "What sport is this?").explanation

The names in `__all__` are the public Python surface; docs/python.md describes them.
"""

import os
from typing import TYPE_CHECKING

from ofax.errors import OfaxError
from ofax.records import Prediction

if TYPE_CHECKING:
    from ofax.predict import Predictor

__all__ = ["OfaxError", "Prediction", "load"]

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


def load(model: str | os.PathLike[str], *, precision: str = "auto") -> "Predictor":
    """Opens a model folder, a published checkpoint, a hub id or `models:/name@alias`."""
    from ofax.predict import Predictor

    return Predictor.load(os.fspath(model), precision)
