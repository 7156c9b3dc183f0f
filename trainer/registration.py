"""Puts what a finished run made into MLflow: its test scores, and its model."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ofax.console import log
from ofax.errors import OfaxError
from ofax.evaluation.protocols import VIEWS
from ofax.evaluation.score import SCORES
from ofax.registry import Registration, register
from ofax.text import read_json_object
from ofax.tracking_store import connect, store_for_run, without_password
from trainer.run_folder import RunFolder
from trainer.tracking import find_or_create_run, flatten


class _Unreachable(OfaxError):
    pass


@contextmanager
def mlflow_run(folder: RunFolder, remedy: str) -> Iterator[tuple[str, str]]:
    """The store, and the run's id in it."""
    from mlflow import MlflowException

    uri, identity = store_for_run(folder.path), folder.info()["id"]
    try:
        yield uri, find_or_create_run(connect(uri), uri, identity, folder.path.resolve().name, {})
    except MlflowException as error:
        raise _Unreachable(
            f"MLflow at {without_password(uri)}: {error.message[:300]}\n{remedy}"
        ) from None


def headline(scores: Mapping[str, Any]) -> dict[str, Any]:
    """What MLflow gets of a scores.json."""
    return {
        task: {name: result[name] for name in ("accuracy", *VIEWS)}
        for task, result in scores["tasks"].items()
    }


def log_figures(folder: RunFolder, figures: Mapping[str, Any]) -> None:
    """Adds nested figures to a finished run, under names like test/vqax/accuracy."""
    from mlflow.entities import Metric

    try:
        with mlflow_run(folder, "The figures were not logged there.") as (uri, run_id):
            now = int(1000 * time.time())
            connect(uri).log_batch(
                run_id, metrics=[Metric(k, v, now, 0) for k, v in flatten(figures)]
            )
    except _Unreachable as error:
        log.warning(str(error))


def register_run(
    folder: RunFolder, name: str, alias: str | None = None, *, if_better: bool = False
) -> Registration:
    folder.info()
    if not folder.model.exists():
        raise OfaxError(
            f"{folder.path} has no model yet. Let it train to a validation, or its end."
        )
    scores: dict[str, float] = {}
    for path in sorted(folder.path.glob(f"eval/*/{SCORES}")):
        found = read_json_object(path)
        scores |= flatten({found["split"]: headline(found)})
    remedy = f"The model is safe. Register it with: ofax register {folder.path} --name {name}"
    with mlflow_run(folder, remedy) as (uri, run_id):
        return register(folder.model, name, uri, run_id, scores, alias, if_better=if_better)
