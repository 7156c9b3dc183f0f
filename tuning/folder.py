"""A sweep's folder: an ordinary run for each trial, and a note in each of what became of it.

These files, not Ray's, are the sweep's state, so it resumes without unpickling anything.
"""

import hashlib
import json
import re
import shutil
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.files import read_versioned, refuse_to_take_over, write_json
from ofax.common.privacy import without_secrets
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError, abridge
from ofax.tracking.store import SWEEP_FILE
from trainer.run.folder import STEPS, VALIDATIONS, RunFolder
from trainer.run.tracking import flatten
from trainer.settings.stored import as_it_ran, may_change
from tuning.space import Point

FORMAT_VERSION = 1
RUNNING, COMPLETED, STOPPED = "running", "completed", "stopped"
DIVERGED, OUT_OF_MEMORY, FAILED = "diverged", "out_of_memory", "failed"


@dataclass(frozen=True)
class Trial:
    path: Path

    @classmethod
    def at(cls, sweep: Path, point: Point) -> "Trial":
        label = "-".join(
            f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in sorted(point.items())
        )
        digest = hashlib.sha256(json.dumps(point, sort_keys=True).encode()).hexdigest()[:6]
        return cls(sweep / f"{re.sub(r'[^a-zA-Z0-9_.=-]', '_', label)[:100]}-{digest}")

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.path)

    def note(self) -> dict[str, Any]:
        path = self.path / "trial.json"
        return read_stored_object(path) if path.exists() else {}

    def mark(self, status: str, cause: str | None = None, **more: Any) -> None:
        note = {
            "started": time.time(),
            **self.note(),
            **more,
            "status": status,
            "cause": without_secrets(cause),
        }
        write_json(self.path / "trial.json", note)

    @property
    def settled(self) -> bool:
        """Whether running it again could change nothing. Other failures may have been mended."""
        return self.note().get("status") in (COMPLETED, STOPPED, DIVERGED)

    def validations(self) -> list[dict[str, Any]]:
        return self.run.rows(VALIDATIONS)

    def steps(self) -> int:
        return max((row["step"] for row in (*self.run.rows(STEPS), *self.validations())), default=0)

    def prune(self) -> None:
        shutil.rmtree(self.run.checkpoints, ignore_errors=True)


def objective(validation: Mapping[str, Any], metric: str) -> float | None:
    """Higher is better. Validation loss breaks ties, at a weight that can do nothing else."""
    value = metric_value(validation, metric)
    if value is None or validation["loss"] is None:
        return None
    return (-value if metric.endswith("loss") else value) - 1e-7 * validation["loss"]


def metric_value(validation: Mapping[str, Any], metric: str) -> float | None:
    return dict(flatten({**validation, **validation["tasks"]})).get(metric)


def trials(sweep: Path) -> list[Trial]:
    """In the order in which they started."""
    found = [Trial(path.parent) for path in sweep.glob("*/trial.json")]
    return sorted(found, key=lambda trial: trial.note()["started"])


def stored_settings(sweep: Path) -> dict[str, Any] | None:
    """None until a trial has taken a step."""
    if not ((sweep / SWEEP_FILE).exists() and any(trial.steps() for trial in trials(sweep))):
        return None
    return dict(read_versioned(sweep / SWEEP_FILE, FORMAT_VERSION)["settings"])


def open_sweep(sweep: Path, settings: Mapping[str, Any]) -> str:
    """Starts a sweep here, or checks that the one here has these settings. Returns its id."""
    refuse_to_take_over(sweep, SWEEP_FILE, ("*/trial.json", "summary.json", "best.json"))
    path = sweep / SWEEP_FILE
    free = may_change() - {"eval_every"}
    fixed = {name: value for name, value in settings.items() if name not in free}
    stored = stored_settings(sweep)
    if stored is not None:
        before = as_it_ran(stored)
        changed = [
            f"{name} was {before[name]}, and is now {value}"
            for name, value in fixed.items()
            if name in stored and before[name] != value
        ]
        if changed:
            raise OfaxError(
                f"{sweep} holds a sweep that differs from this one:{abridge(changed)}\n"
                "Restore those to resume it, or give another --out."
            )
        return str(read_versioned(path, FORMAT_VERSION)["id"])
    for trial in trials(sweep):  # None of them took a step.
        shutil.rmtree(trial.path)
    identity = uuid.uuid4().hex
    write_json(path, {"format_version": FORMAT_VERSION, "id": identity, "settings": fixed})
    return identity
