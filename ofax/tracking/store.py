"""Which MLflow store to use."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from ofax.errors import OfaxError

DATABASE = "mlflow.db"
SWEEP_FILE = "sweep.json"
_SQLITE = "sqlite:///"


def store_for_run(run: Path) -> str:
    """MLFLOW_TRACKING_URI, or else one SQLite file beside the run folders, or their sweep's."""
    folder = run.resolve().parent
    if (folder / SWEEP_FILE).exists():
        folder = folder.parent
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{folder / DATABASE}"


def store_for_lookup() -> str:
    """The store in which `models:/` names are sought."""
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        return uri
    for path in (Path("runs", DATABASE), Path(DATABASE)):
        if path.is_file():
            return f"{_SQLITE}{path.resolve()}"
    if uri := os.environ.get("MLFLOW_REGISTRY_URI"):
        return uri
    raise OfaxError(
        f"There is no runs/{DATABASE} here. Name the store in which the model was registered: "
        f"export MLFLOW_TRACKING_URI={_SQLITE}/PATH/TO/{DATABASE}"
    )


def database_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).resolve() if uri.startswith(_SQLITE) else None


def connect(uri: str, registry: str | None = None) -> Any:
    """An MlflowClient. Its registry is MLFLOW_REGISTRY_URI, or else MLflow's default for `uri`.

    Two processes that create one SQLite store at once would corrupt it.
    """
    from mlflow import MlflowClient

    if (path := database_file(uri)) is None:
        return MlflowClient(uri, registry)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        return MlflowClient(uri, registry)


@contextmanager
def as_global_store(uri: str) -> Iterator[None]:
    """Some of MLflow's functions use its global store, whatever they are told. It is put back."""
    import mlflow

    variables, before = dict(os.environ), mlflow.get_tracking_uri()
    from_code = mlflow.is_tracking_uri_set() and before != variables.get("MLFLOW_TRACKING_URI")
    connect(uri)
    mlflow.set_tracking_uri(uri)
    try:
        yield
    finally:
        mlflow.set_tracking_uri(before if from_code else None)  # This also clears the variable.
        os.environ.update(variables)


def check_registry_names(name: str, alias: str | None = None) -> None:
    """Both must fit in `models:/name@alias`, and in MLflow's filter strings."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise OfaxError(f"{name!r} cannot name a model. Use letters, digits, '.', '-' and '_'.")
    if alias is not None and (
        not re.fullmatch(r"[\w-]+", alias) or re.fullmatch(r"latest|v\d+", alias, re.IGNORECASE)
    ):
        raise OfaxError(f"MLflow does not allow the alias {alias!r}. Use a word such as champion.")
