"""Puts what a finished run made into MLflow: its test scores, and its model."""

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


@contextmanager
def _mlflow_run(folder: RunFolder, remedy: str) -> Iterator[tuple[str, str]]:
    """The store, and the run's id in it."""
    from mlflow import MlflowException

    uri, identity = store_for_run(folder.path), folder.info()["id"]
    try:
        yield uri, find_or_create_run(connect(uri), uri, identity, folder.path.resolve().name, {})
    except MlflowException as error:
        raise OfaxError(
            f"MLflow at {without_password(uri)}: {error.message[:300]}\n{remedy}"
        ) from None


def _figures(scores: Mapping[str, Any], prefix: str) -> dict[str, float]:
    results = {
        task: {name: result[name] for name in ("accuracy", *VIEWS)}
        for task, result in scores["tasks"].items()
    }
    return dict(flatten(results, f"{prefix}/"))


def log_evaluation(folder: RunFolder, split: str, scores: Mapping[str, Any]) -> None:
    from mlflow.entities import Metric

    try:
        with _mlflow_run(folder, f"The scores are in {folder.path / 'eval'}.") as (uri, run_id):
            client = connect(uri)
            time = client.get_run(run_id).info.start_time  # Fixed, so that a repeat adds nothing.
            metrics = [Metric(k, v, time, 0) for k, v in _figures(scores, split).items()]
            client.log_batch(run_id, metrics=metrics)
    except OfaxError as error:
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
        scores |= _figures(read_json_object(path), path.parent.name.rpartition("-")[2])
    remedy = f"The model is safe. Register it with: ofax register {folder.path} --name {name}"
    with _mlflow_run(folder, remedy) as (uri, run_id):
        return register(folder.model, name, uri, run_id, scores, alias, if_better=if_better)
