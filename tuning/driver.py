"""A sweep from start to end: the checks, the search, and the winner."""

import dataclasses
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ofax.common.cache import delete_cache
from ofax.common.console import log, show
from ofax.common.files import exclusive, is_run
from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError
from ofax.evaluation.metrics.bertscore import BertScore
from ofax.tracking.store import connect, store_for_run
from trainer.data import make_demo_data, open_data
from trainer.run.folder import CACHE
from trainer.run.registration import register_run
from trainer.run.tracking import Tracker, find_or_create_run
from trainer.settings.ds_config import deepspeed_config
from trainer.settings.groups import GPU_WORKERS
from tuning import folder, summary
from tuning.cluster import place, ray_session
from tuning.folder import Trial
from tuning.settings import SweepConfig
from tuning.space import Space
from tuning.trial import Job

_MLFLOW_STATUS = {folder.COMPLETED: "FINISHED", folder.STOPPED: "KILLED", folder.RUNNING: "KILLED"}
_PASSED_ON = ("MLFLOW_", "OFAX_", "HF_HUB_OFFLINE")


def run_sweep(space: Space, config: SweepConfig) -> dict[str, Any]:
    out = space.base.run_folder
    _check_settings(space, config)
    with exclusive(out / ".lock", f"Another sweep is running in {out}. Choose another --out."):
        if space.base.data is None:
            log.info("No --data, so this sweeps the demo's drawn data and model.")
            make_demo_data(out, space.base.seed)
            space = dataclasses.replace(space, base=space.base.settle(data=space.base.shards))
        fingerprints = _check_data(space, config.metric)
        identity = folder.open_sweep(
            out, {**space.describe(), "metric": config.metric, **fingerprints}
        )
        uri = store_for_run(out)
        client, parent = _parent_run(uri, identity, out.name)
        tags = {"mlflow.parentRunId": parent}
        _search(space, config, uri, tags)
        delete_cache(out / CACHE)
        for trial in folder.trials(out):
            _complete_in_mlflow(trial, tags)
        result = summary.summarise(out, space, config.metric, parent)
        _record(client, parent, result, space, out)
        _conclude(result, space, out)
    return result


def _check_settings(space: Space, config: SweepConfig) -> None:
    if not space.base.eval_every:
        raise OfaxError("A sweep compares trials by validation. Set --eval-every above 0.")
    if space.grid(1) is None and not config.trials:
        raise OfaxError("A range has no end. Say how many trials to run, with --trials N.")
    for size in space.batch_sizes:
        deepspeed_config(space.base.replace(batch_size=size), config.ranks_per_trial)
        if space.interval % size or space.budget % size:
            log.warning(
                f"Steps of {size} do not divide the {space.interval:,} examples between "
                f"validations, or the {space.budget:,} in all, so those trials are rounded to "
                "whole steps."
            )


def _check_data(space: Space, metric: str) -> dict[str, str]:
    data = open_data(space.base)
    validated = list(data.held_out("val"))
    if not validated:
        raise OfaxError(
            f"{space.base.data} has no val split, and a sweep never looks at test. Shard one."
        )
    kinds = ["score", "accuracy", "loss"]
    known = kinds + [f"{task}/{kind}" for task in validated for kind in (*kinds, "bertscore")]
    pointing = (task for task in validated if data.manifests[task].has_evidence)
    known += [f"{task}/{kind}" for task in pointing for kind in ("pointing", "boxes_found")]
    if metric not in known:
        raise OfaxError(f"There is no metric {metric!r}. Choose from {', '.join(known)}.")
    if metric.endswith("bertscore"):
        if not space.base.explanations:
            raise OfaxError("Without explanations there is no BERTScore. Choose another --metric.")
        BertScore("cpu", space.base.bertscore_model)  # It says what is missing, if anything is.
    return {
        f"the fingerprint of {task}/{name}": split.fingerprint
        for task, manifest in data.manifests.items()
        for name, split in manifest.splits.items()
        if name != "test"
    }


def _parent_run(uri: str, identity: str, name: str) -> tuple[Any, str]:
    from mlflow import MlflowException

    try:
        client = connect(uri)
        return client, find_or_create_run(client, uri, identity, name, {})
    except MlflowException as error:
        raise OfaxError(
            f"A sweep needs MLflow at its start, and {without_secrets(uri)} does not answer: "
            f"{error.message[:200]}\nStart it, or unset MLFLOW_TRACKING_URI."
        ) from None


def _search(space: Space, config: SweepConfig, uri: str, tags: Mapping[str, str]) -> None:
    out, grid = space.base.run_folder, space.grid(config.trials)
    wanted = len(grid) if grid else (config.trials or 0) * max(len(space.seeds), 1)
    if sum(trial.settled for trial in folder.trials(out)) >= max(wanted, len(folder.trials(out))):
        return
    variables = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
    variables["MLFLOW_TRACKING_URI"] = uri
    # The embedded Ray has a HOME of its own; the trials get the user's back.
    if not config.address:
        variables["HOME"] = str(Path.home())
    with ray_session(config.address) as ray:
        from tuning.search import search

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        workers = GPU_WORKERS if space.base.workers is None else space.base.workers
        asked = config.ranks_per_trial, config.cpus_per_rank, config.gpus_per_rank
        placement = place(nodes, *asked, workers)
        if space.base.workers is None:
            base = space.base.replace(workers=placement.loader_workers)
            space = dataclasses.replace(space, base=base)
        if not placement.gpus:  # Ray leaves every GPU visible to a worker that asked for none.
            variables["CUDA_VISIBLE_DEVICES"] = ""
        log.info(
            f"{wanted} trials of up to {space.budget:,} examples, {placement.at_once} at a time."
        )
        search(Job(space, out, config.metric, placement, variables, tags), config.trials)
    shutil.rmtree(out / ".ray", ignore_errors=True)


def _complete_in_mlflow(trial: Trial, tags: Mapping[str, str]) -> None:
    """Tune ends a stopped trial's process abruptly, so its last metrics are sent here."""
    note = trial.note()
    if is_run(trial.path):
        outcome = {"status": note["status"], "cause": note["cause"]}
        Tracker(trial.run, {**tags, "trial": outcome}).close(
            _MLFLOW_STATUS.get(note["status"], "FAILED")
        )


def _record(client: Any, parent: str, result: Mapping[str, Any], space: Space, out: Path) -> None:
    from mlflow import MlflowException

    try:
        if best := result["best"]:
            client.log_metric(parent, f"best/{result['metric']}", best["score"])
            for name in space.axes:
                client.set_tag(parent, f"best/{name}", best[name])
        for name in (summary.SUMMARY, summary.BEST, summary.PLOT):
            if (out / name).exists():
                client.log_artifact(parent, str(out / name))
        client.set_terminated(parent, "FINISHED" if best else "FAILED")
    except MlflowException:
        log.warning("MLflow lacks the sweep's summary. When it is back, the same command sends it.")


def _conclude(result: Mapping[str, Any], space: Space, out: Path) -> None:
    show(summary.describe(result, list(space.axes)))
    if result["best"] is None:
        raise OfaxError(
            f"Every trial failed, or one seed of every setting. The causes are above, and in "
            f"{out / summary.SUMMARY}."
        )
    winner = Trial(out / result["best"]["run"])
    for trial in folder.trials(out):
        if trial != winner and trial.settled:
            trial.prune()
    show(
        f"The best run is {winner.path}\nTrain it again with: ofax train --config "
        f"{out / summary.BEST}"
    )
    if space.base.register_as:
        show(register_run(winner.run, space.base.register_as).describe())
