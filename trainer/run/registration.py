"""Puts what a finished run made into MLflow: its test scores, and its model."""

import functools
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError
from ofax.evaluation.folder import SCORES, made_with, read_scores
from ofax.models.loading import load_model
from ofax.models.options import FixedDecoding, Loading, ModelOptions
from ofax.models.store import model_digest, model_notes
from ofax.models.vlm.model import NeedsOwnCode
from ofax.predict.local import LocalModel
from ofax.results import VIEWS, Scores
from ofax.tracking.contest import validation_tags
from ofax.tracking.registry import Registration, register
from ofax.tracking.store import connect, store_for_run
from ofax.verdict import for_a_sentence
from trainer.data import open_data
from trainer.distributed.ranks import Ranks
from trainer.run.folder import RunFolder
from trainer.run.tracking import DeletedExperiment, flatten, mlflow_run_of
from trainer.settings.config import TrainConfig
from trainer.settings.stored import as_it_ran
from trainer.validation import Validator

_OF_VALIDATION = ("task", "val_rows", "explanations", "bertscore_model", *FixedDecoding.fields())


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
    folder: RunFolder,
    name: str,
    alias: str | None = None,
    *,
    if_better: bool = False,
    data: str | None = None,
) -> Registration:
    folder.info()
    if not folder.model.exists():
        raise OfaxError(
            f"{folder.path} has no model yet. Let it train to a validation, or its end."
        )
    scores = own_scores(folder)
    remedy = f"The model is safe. Register it with: ofax register {folder.path} --name {name}"
    with mlflow_run(folder, remedy) as (uri, run_id):
        judge = functools.partial(_validate, folder, data) if if_better else None
        return register(folder.model, name, connect(uri), run_id, scores, alias, if_better=judge)


def _validate(folder: RunFolder, data: str | None, model: Path) -> dict[str, str]:
    """Any model, as this run validates its own."""
    stored = as_it_ran(folder.settings())
    shards = data or stored["data"] or str(folder.path / "shards")
    config = TrainConfig.parse({name: stored[name] for name in _OF_VALIDATION} | {"data": shards})
    try:
        opened = open_data(config)
    except OfaxError as error:
        raise OfaxError(f"{error}\nIf the shards lie elsewhere, give --data.") from None
    datasets = opened.held_out("val")
    if not datasets:
        raise OfaxError(f"{shards} has no val rows. Give --data the shards that the run used.")
    local = LocalModel.load(Loading(model=str(model.resolve())), with_digest=False)
    validator = Validator(datasets, config, Ranks(0, 1, local.device))
    looks = model_notes(folder.model)["validation"].get("looks", 1)
    splits = {f"{task}/val": dataset.split.fingerprint for task, dataset in datasets.items()}
    return validation_tags(validator.of_model(local, looks), splits)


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
