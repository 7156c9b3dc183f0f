"""Copies a run's logs to MLflow, from a thread, so that an outage never holds up training.

The files in the run's folder are the record. Whatever MLflow lacks of them is sent whenever it
answers: during the run, or the next time that the same command is run.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ofax.common.console import log
from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError, first_line
from ofax.tracking.store import connect, database_file, store_for_run
from trainer.run.folder import STEPS, VALIDATIONS, RunFolder
from trainer.settings.stored import may_change

EXPERIMENT = "ofax"
_INTERVAL_SECONDS = 5
_LAST_WAIT_SECONDS = 60
_LOGS = {STEPS: ("", "lr"), VALIDATIONS: ("val/", "accuracy")}
"""Each log's prefix in MLflow, and a field of every line, which shows the steps that MLflow has."""


class DeletedExperiment(OfaxError):
    pass


def _experiment_id(client: Any, uri: str) -> str:
    from mlflow import MlflowException

    name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
    stated_id = os.environ.get("MLFLOW_EXPERIMENT_ID")
    if stated_id and not name:
        experiment = client.get_experiment(stated_id)
    else:
        name = name or EXPERIMENT
        experiment = client.get_experiment_by_name(name)
    if experiment is None:
        database = database_file(uri)  # Left alone, artifacts would follow the working directory.
        try:
            return client.create_experiment(
                name, database and (database.parent / "mlruns").as_uri()
            )
        except MlflowException:  # Unless another job has just made it.
            if (experiment := client.get_experiment_by_name(name)) is None:
                raise
    if experiment.lifecycle_stage == "deleted":
        raise DeletedExperiment(
            f"The experiment {experiment.name} is deleted. Name another in MLFLOW_EXPERIMENT_NAME, "
            f"or restore it: mlflow experiments restore -x {experiment.experiment_id}"
        )
    return experiment.experiment_id


def mlflow_run_of(run: RunFolder, client: Any, uri: str, tags: Mapping[str, str]) -> str:
    """A run stays in the experiment that it began in, whichever is named now."""
    from mlflow import MlflowException

    info = run.info()
    if (recorded := info.get("mlflow", {})).get("uri") == without_secrets(uri):
        with suppress(MlflowException):
            if client.get_run(recorded["run_id"]).info.lifecycle_stage == "active":
                return recorded["run_id"]
    return find_or_create_run(client, uri, info["id"], run.path.resolve().name, tags)


def find_or_create_run(
    client: Any, uri: str, run_id: str, name: str, tags: Mapping[str, str]
) -> str:
    """Runs are sought by our own id, so no crash or change of store makes a second one."""
    experiment = _experiment_id(client, uri)
    found = client.search_runs([experiment], f"tags.`ofax.id` = '{run_id}'")
    run = (
        found[0]
        if found
        else client.create_run(experiment, run_name=name, tags={"ofax.id": run_id, **tags})
    )
    return str(run.info.run_id)


def mlflow_command(run: RunFolder) -> str:
    """Where to see the run: a server's address, or the command that starts one."""
    store = without_secrets(store_for_run(run.path))
    return store if store.startswith("http") else f"mlflow ui --backend-store-uri {store}"


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested values under names like `val/vqax/loss`. Ones that are absent are left out."""
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value


class Tracker:
    def __init__(self, run: RunFolder, tags: Mapping[str, Any]) -> None:
        import mlflow  # noqa: F401  Imported here, not on the thread, beside which others import.

        self.run = run
        self.uri = store_for_run(run.path)
        self.run_id: str | None = None
        settings = run.settings()
        info = run.info()
        # MLflow refuses to change a parameter, so what a resume may change is a tag.
        free = may_change()
        self._params = {k: str(v) for k, v in flatten(settings) if k not in free}
        changing = {name: value for name, value in settings.items() if name in free}
        facts = {
            name: info.get(name)
            for name in ("fingerprint", "commit", "versions", "hardware", "code")
        }
        self._tags = {name: str(value) for name, value in flatten({**changing, **facts, **tags})}
        self._client: Any = None
        self._sent: dict[str, set[int]] = {}
        self._offsets: dict[str, int] = {}
        self._status = "RUNNING"
        self._closing = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def close(self, status: str) -> None:
        """Sends the rest, waiting a bounded time."""
        self._status = status
        self._closing.set()
        self._thread.join(_LAST_WAIT_SECONDS)
        if self.run_id:
            self.run.update(mlflow={"uri": without_secrets(self.uri), "run_id": self.run_id})
        if self._failing or self._thread.is_alive():
            log.warning("MLflow lacks some metrics. When it is back, the same command sends them.")

    def _work(self) -> None:
        while True:
            last = self._closing.is_set()
            try:
                self._send()
                if last:
                    self._client.set_terminated(self.run_id, self._status)
                self._failing = False
            except Exception as error:  # Whatever MLflow's trouble is, it is not training's.
                if not self._failing:
                    reason = first_line(error)
                    log.warning(f"Cannot log to MLflow; training goes on. ({reason})")
                self._failing, self._client = True, None
            if last:
                return
            self._closing.wait(_INTERVAL_SECONDS)

    def _connect(self) -> None:
        from mlflow.entities import Param, RunTag

        client = connect(self.uri)
        self.run_id = mlflow_run_of(self.run, client, self.uri, self._tags)
        client.update_run(self.run_id, status="RUNNING")
        logged = client.get_run(self.run_id).data.params
        client.log_batch(
            self.run_id,
            params=[Param(*pair) for pair in self._params.items() if pair[0] not in logged],
            tags=[RunTag(*pair) for pair in self._tags.items()],
        )
        for name, (prefix, marker) in _LOGS.items():
            history = client.get_metric_history(self.run_id, prefix + marker)
            self._sent[name] = {metric.step for metric in history}
        self._client, self._offsets = client, {}

    def _send(self) -> None:
        from mlflow.entities import Metric

        if self._client is None:
            self._connect()
        for name, (prefix, _) in _LOGS.items():
            rows, self._offsets[name] = self.run.rows_from(name, self._offsets.get(name, 0))
            rows = [row for row in rows if row["step"] not in self._sent[name]]
            for start in range(0, len(rows), 20):  # Whole lines, within MLflow's limit on a batch.
                metrics = [
                    Metric(key, float(value), int(1000 * row["time"]), row["step"])
                    for row in rows[start : start + 20]
                    for key, value in flatten(row, prefix)
                    if key.removeprefix(prefix) not in ("step", "time")
                    and isinstance(value, int | float)
                ]
                self._client.log_batch(self.run_id, metrics=metrics)
