"""Puts what a finished run made into MLflow: its test scores, and its model."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ofax.common.console import log
from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError
from ofax.evaluation.folder import SCORES, made_with, read_scores
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.models.store import model_digest
from ofax.models.vlm.model import NeedsOwnCode
from ofax.results import VIEWS, Scores
from ofax.tracking.registry import Registration, register
from ofax.tracking.store import connect, store_for_run
from ofax.verdict import for_a_sentence
from trainer.run.folder import RunFolder
from trainer.run.tracking import DeletedExperiment, flatten, mlflow_run_of


class _Unreachable(OfaxError):
    pass


@contextmanager
def mlflow_run(folder: RunFolder, remedy: str) -> Iterator[tuple[str, str]]:
    """The store, and the run's id in it."""
    from mlflow import MlflowException

    uri = store_for_run(folder.path)
    try:
        yield uri, mlflow_run_of(folder, connect(uri), uri, {})
    except (MlflowException, DeletedExperiment) as error:
        raise _Unreachable(
            f"MLflow at {without_secrets(uri)}: {str(error)[:400]}\n{remedy}"
        ) from None


def headline(scores: Scores) -> dict[str, Any]:
    """What MLflow gets of a scores.json."""
    return {
        task: {
            "accuracy": result["accuracy"],
            **{str(view): result[view] for view in VIEWS},
            "lenient_accuracy": result["accuracies"]["lenient"],
            "pictures_in_train": result.get("pictures_in_train"),
            "lead_over_guessing": guess["lead"] if (guess := result.get("guess")) else None,
        }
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
    scores = own_scores(folder)
    remedy = f"The model is safe. Register it with: ofax register {folder.path} --name {name}"
    with mlflow_run(folder, remedy) as (uri, run_id):
        return register(
            folder.model, name, connect(uri), run_id, scores, alias, if_better=if_better
        )


def own_scores(folder: RunFolder) -> dict[str, Any]:
    """Each split's and task's newest scores in RUN/eval, of those that the present weights made."""
    paths = sorted(folder.path.glob(f"eval/*/{SCORES}"), key=lambda path: path.stat().st_mtime)
    try:
        digest = model_digest(load_model(ModelOptions(model=str(folder.model)))) if paths else None
    except NeedsOwnCode:
        log.warning("Scores are left out: tying them to these weights would run the model's code.")
        return {}
    splits: dict[str, dict[str, Any]] = defaultdict(dict)
    for path in paths:
        scores = read_scores(path)
        if made_with(path.parent).get("model") != digest:
            log.warning(f"{path.parent} is of another model than {folder.model}. It is left out.")
            continue
        if scores.get("limit"):
            log.warning(f"{path.parent} holds only part of its split. It is left out.")
            continue
        for task, figures in headline(scores).items():
            about: dict[str, Any] = {"protocol": scores["protocol"], "data": scores["data"][task]}
            about |= {"decoding": scores.get("decoding"), "rows": scores["tasks"][task]["rows"]}
            if guess := scores["tasks"][task].get("guess"):
                about["guess"] = json.dumps(for_a_sentence(guess))
            splits[scores["split"]][task] = figures | about
    return dict(flatten(splits))
