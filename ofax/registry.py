"""Registers a model folder in MLflow, as a version that needs nothing else to load."""

import importlib.metadata
import io
import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ofax.errors import OfaxError
from ofax.files import sha256
from ofax.models.store import model_notes
from ofax.models.tensors import WEIGHTS
from ofax.tracking_store import as_global_store, check_registry_names, connect

_NEEDED = (
    "filelock",
    "numpy",
    "pandas",
    "pillow",
    "pydantic",
    "safetensors",
    "timm",
    "torch",
    "torchvision",
    "tqdm",
    "transformers",
)


@dataclass(frozen=True)
class Registration:
    name: str
    version: str
    alias: str | None = None
    """Set if the alias now names this version."""
    note: str = ""

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.version}"

    def describe(self) -> str:
        alias = f" and models:/{self.name}@{self.alias}" if self.alias else ""
        return f"Registered as {self.uri}{alias}. {self.note}".strip()


def register(
    folder: Path,
    name: str,
    uri: str,
    run_id: str,
    scores: Mapping[str, float],
    alias: str | None = None,
    *,
    if_better: bool = False,
) -> Registration:
    """Registering the same weights under the same name again gives the version that they have."""
    check_registry_names(name, alias)
    client, tags = connect(uri), _tags(folder) | {k: f"{v:.4f}" for k, v in scores.items()}
    if if_better and "val/score" not in tags:
        raise OfaxError(
            f"--if-better compares validation scores, and {folder} was never validated."
        )
    same = f"name = '{name}' and tags.`weights_sha256` = '{tags['weights_sha256']}'"
    known = client.search_model_versions(same)
    version = str(known[0].version if known else _log_version(folder, name, uri, run_id, tags))
    for key, value in tags.items():
        client.set_model_version_tag(name, version, key, value)
    holder = client.get_registered_model(name).aliases.get(alias)
    contested = if_better and holder is not None and str(holder) != version
    if contested and (reason := _why_not_better(tags, client.get_model_version(name, holder).tags)):
        return Registration(name, version, note=f"{alias} stays at version {holder}: {reason}.")
    if alias:
        client.set_registered_model_alias(name, alias, version)
    return Registration(name, version, alias)


def _tags(folder: Path) -> dict[str, str]:
    notes = model_notes(folder)
    tags: dict[str, str] = {
        name: str(notes[name]) for name in ("task", "step", "fingerprint") if name in notes
    }
    if validation := notes.get("validation"):
        data = {
            task: notes["splits"][f"{task}/val"]
            + (f", a sample of {result['examples']}" if "sampled_from" in result else "")
            for task, result in validation["tasks"].items()
        }
        tags["val/score"] = repr(validation["score"])
        tags["val/criterion"] = validation["criterion"]
        tags["val/data"] = json.dumps(data, sort_keys=True)
    return {**tags, "weights_sha256": sha256(folder / WEIGHTS)}


def _why_not_better(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str | None:
    if theirs.get("val/data") != ours["val/data"]:
        return "it was not validated on the same rows, so the scores cannot be compared"
    if theirs["val/criterion"] != ours["val/criterion"]:
        return f"its score is {theirs['val/criterion']}, and this one's {ours['val/criterion']}"
    mine, other = float(ours["val/score"]), float(theirs["val/score"])
    return (
        None if mine > other else f"its validation score is {other:.2f}, and this one's {mine:.2f}"
    )


@contextmanager
def _active_run(uri: str, run_id: str) -> Iterator[None]:
    """MLflow logs models only into its active run. The run keeps its status."""
    import mlflow

    status = connect(uri).get_run(run_id).info.status
    with as_global_store(uri), warnings.catch_warnings(action="ignore"):
        mlflow.start_run(run_id)
        try:
            yield
        finally:
            mlflow.end_run(status)


def _interface() -> dict[str, Any]:
    """The signature, and an example of an input."""
    import pandas as pd
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema

    needed = [ColSpec("string", "task"), ColSpec("string", "text"), ColSpec("binary", "image")]
    optional = [ColSpec("string", column, required=False) for column in ("choices", "boxes")]
    said = Schema([ColSpec("string", "answer"), ColSpec("string", "explanation")])
    picture = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(picture, "PNG")
    example = {"task": "vqax", "text": "What colour is this?", "image": picture.getvalue()}
    signature = ModelSignature(Schema([*needed, *optional]), said)
    return {"signature": signature, "input_example": pd.DataFrame([example])}


def _log_version(folder: Path, name: str, uri: str, run_id: str, tags: Mapping[str, str]) -> str:
    import mlflow

    package, client = Path(__file__).parent, connect(uri)
    with _active_run(uri, run_id):
        logged = mlflow.pyfunc.log_model(
            name="model",
            python_model=str(package / "mlflow_model.py"),
            artifacts={"model": str(folder.resolve())},
            code_paths=[str(package)],
            pip_requirements=[_pinned(library) for library in _NEEDED],
            metadata=dict(tags),
            **_interface(),
        )
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        version = client.create_model_version(
            name, logged.model_uri, run_id, model_id=logged.model_id
        )
    return str(version.version)


def _pinned(name: str) -> str:
    return f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
