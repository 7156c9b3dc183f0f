"""Registers a model folder in MLflow, as a version that needs nothing else to load."""

import functools
import importlib.metadata
import re
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.privacy import for_sharing
from ofax.errors import OfaxError
from ofax.models.card import write_card
from ofax.models.loading import load_setup, local_folder
from ofax.models.options import ModelOptions
from ofax.models.store import model_notes, read_traits, weights_digest
from ofax.models.tensors import WEIGHTS
from ofax.models.vlm.model import NeedsOwnCode
from ofax.tracking.contest import AHEAD, Validate, contest, validation_tags
from ofax.tracking.signature import interface
from ofax.tracking.store import as_global_store, check_registry_names
from ofax.verdict import validated_guesses, verdict

_NEEDED = (
    "chardet",
    "filelock",
    "huggingface-hub",
    "numpy",
    "pandas",
    "pillow",
    "psutil",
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
    client: Any,
    run_id: str,
    scores: Mapping[str, float | str],
    alias: str | None = None,
    *,
    if_better: Validate | None = None,
) -> Registration:
    """Registering the same weights under the same name again gives the version that they have.

    With `if_better`, the alias moves only to a better model, and that function is the judge.
    """
    check_registry_names(name, alias)
    tags = _tags(folder) | {
        k: f"{v:.4f}" if isinstance(v, float) else str(v) for k, v in scores.items()
    }
    if if_better and "val/score" not in tags:
        raise OfaxError(
            f"--if-better compares validation scores, and {folder} was never validated."
        )
    key = functools.partial(_tag_key, client)
    stored = {key(tag): value for tag, value in tags.items()}
    version = _version_of(client, name, tags["weights_sha256"])
    if version is None:
        version = _create_version(client, folder, name, run_id, stored, scores)
    else:
        for tag, value in stored.items():
            client.set_model_version_tag(name, version, tag, value)
    holder = client.get_registered_model(name).aliases.get(alias)
    notes = []
    if if_better and holder is not None and str(holder) != version:
        held = client.get_model_version(name, holder).tags
        theirs = {tag: held[key(tag)] for tag in (*tags, AHEAD) if key(tag) in held}
        opened = local_folder(f"models:/{name}/{holder}", client.tracking_uri)
        moves, reason = contest(folder, tags, opened, theirs, if_better)
        if not moves:
            return Registration(name, version, note=f"{alias} stays at version {holder}: {reason}.")
        if client.get_registered_model(name).aliases.get(alias) != holder:  # It moved meanwhile.
            return register(folder, name, client, run_id, scores, alias, if_better=if_better)
        notes.append(f"Version {holder} gives way: {reason}.")
    if alias:
        client.set_registered_model_alias(name, alias, version)
    guesses = validated_guesses(model_notes(folder))
    if not all(guess["ahead"] for guess in guesses.values()):
        notes.append(verdict(guesses, "the val"))
    return Registration(name, version, alias, " ".join(notes))


def _tags(folder: Path) -> dict[str, str]:
    notes = model_notes(folder)
    tags: dict[str, str] = {
        name: str(notes[name]) for name in ("task", "step", "fingerprint") if name in notes
    }
    if validation := notes.get("validation"):
        tags |= validation_tags(validation, notes["splits"])
    return {**tags, "weights_sha256": weights_digest(folder)}


def _tag_key(client: Any, tag: str) -> str:
    """Unity Catalog's rules for tags reserve some characters."""
    in_unity_catalog = client._registry_uri.startswith("databricks-uc")
    return re.sub(r"[.,=/:-]", "_", tag) if in_unity_catalog else tag


def _version_of(client: Any, name: str, digest: str) -> str | None:
    """Unity Catalog can search only by name, and its results have no tags."""
    from mlflow import MlflowException

    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    for found in client.search_model_versions(f"name = '{name}'"):
        if client.get_model_version(name, found.version).tags.get("weights_sha256") == digest:
            return str(found.version)
    return None


def _create_version(
    client: Any,
    folder: Path,
    name: str,
    run_id: str,
    tags: Mapping[str, str],
    scores: Mapping[str, Any],
) -> str:
    """The version appears last, with its tags, so a kill leaves a whole one or none."""
    import mlflow
    from mlflow.entities import LoggedModelOutput

    package, experiment = Path(__file__).parents[1], client.get_run(run_id).info.experiment_id
    logged = client.create_logged_model(experiment, "model", run_id)
    with (
        tempfile.TemporaryDirectory(prefix="ofax-") as scratch,
        warnings.catch_warnings(action="ignore"),
    ):
        packed = Path(scratch, "model")
        mlflow.pyfunc.save_model(
            packed,
            mlflow_model=mlflow.models.Model(run_id=run_id, model_id=logged.model_id),
            python_model=str(package / "serving/mlflow_model.py"),
            artifacts={"model": str(folder.resolve())},
            code_paths=[str(package)],
            pip_requirements=[_pinned(library) for library in _NEEDED],
            metadata=dict(tags),
            **interface(read_traits(folder)),
        )
        described = mlflow.models.Model.load(packed)  # MLflow notes where each file came from.
        described.flavors = for_sharing(described.flavors)
        described.save(packed / "MLmodel")
        for scrap in packed.glob("artifacts/**/.*.partial"):  # What a killed export left.
            scrap.unlink()
        copy = next(packed.glob(f"artifacts/*/{WEIGHTS}")).parent
        if weights_digest(copy) != tags["weights_sha256"]:
            raise OfaxError(f"Training replaced {folder} just now. Run this again.")
        with suppress(NeedsOwnCode):  # It then keeps the card that training wrote.
            model = load_setup(copy, ModelOptions(model=str(folder)))
            write_card(copy, model, model_notes(copy), scores)
        client.log_model_artifacts(logged.model_id, str(packed))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
    source, model_id, registry = logged.model_uri, logged.model_id, client._registry_uri
    if registry != client.tracking_uri and not registry.startswith("databricks"):
        source, model_id = logged.artifact_location, None  # It cannot look up the logged model.
    with as_global_store(client.tracking_uri):
        return str(
            client.create_model_version(name, source, run_id, tags, model_id=model_id).version
        )


def _pinned(name: str) -> str:
    return f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
