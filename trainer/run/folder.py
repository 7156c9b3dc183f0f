"""A run's folder: its settings, its identity and its logs. docs/formats.md lists the files."""

import importlib.metadata
import json
import logging
import math
import os
import platform
import re
import subprocess
import uuid
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.common.files import (
    RUN_FILE,
    is_run,
    open_for_writing,
    read_versioned,
    read_whole_lines,
    refuse_to_take_over,
    sync,
    write_json,
    write_json_lines,
)
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError, abridge
from ofax.measures.fingerprint import differ
from ofax.tracking.store import SWEEP_FILE
from trainer.settings.config import TrainConfig
from trainer.settings.stored import differences, keeping_defaults, left_to_ofax

FORMAT_VERSION = 1
CACHE = "tower-cache"
STEPS, VALIDATIONS = "metrics.jsonl", "validation.jsonl"
_WRITTEN = ("model", "checkpoints", "config.json", "ds_config.json", STEPS, VALIDATIONS)
_LIBRARIES = ("ofax", "torch", "deepspeed", "transformers", "timm", "webdataset", "mlflow")


class RunFolder:
    """Only the first rank writes here, checkpoints aside."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.checkpoints = path / "checkpoints"

    @property
    def in_sweep(self) -> bool:
        return (self.path.resolve().parent / SWEEP_FILE).exists()

    @property
    def cache(self) -> Path:
        """Of a frozen tower's outputs, without --cache-dir. A sweep's trials share the sweep's."""
        return (self.path.resolve().parent if self.in_sweep else self.path) / CACHE

    def evaluation(self, task: str, split: str) -> Path:
        return self.path / "eval" / f"{task}-{split}"

    def info(self) -> dict[str, Any]:
        """The content of run.json."""
        path = self.path / RUN_FILE
        if not path.is_file():
            raise OfaxError(f"{self.path} is not a run's folder. Give the --out of a training run.")
        return read_versioned(path, FORMAT_VERSION)

    def update(self, **changes: Any) -> None:
        write_json(self.path / RUN_FILE, {**self.info(), **changes})

    def has_progress(self) -> bool:
        """An attempt that saved nothing has nothing to lose."""
        return self.model.exists() or any(self.checkpoints.glob("step-*"))

    def with_kept_defaults(self, config: TrainConfig) -> TrainConfig:
        if not self.has_progress():
            return config
        return keeping_defaults(
            config, self.settings(), self.chosen() if is_run(self.path) else None
        )

    def chosen(self) -> list[str] | None:
        """The settings that its user left to ofax at its start, if it has recorded them."""
        return self.info().get("chosen")

    def lengthened_at(self) -> int:
        return self.info().get("lengthened_at", 0)

    def _newest_checkpoint(self) -> int:
        steps = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return max(map(int, filter(str.isdigit, steps)), default=0)

    def _why_length_is_fixed(self, config: TrainConfig) -> str | None:
        """None if it can go on to the length that the user has given."""
        info, step = self.info(), self._newest_checkpoint()
        if not self.settings().get("decay_steps") or config.max_epochs_per_task:
            return "Its learning rate or its mix follows its length, so it cannot be lengthened."
        if info["finished"] and step != info["step"]:
            return "Its last checkpoint is gone, so it cannot be lengthened."
        if not config.stated("max_steps") or config.max_steps <= step:
            return f"It has taken {step:,} steps, and only a --max-steps above that lengthens it."
        return None

    @contextmanager
    def keeping_messages(self) -> Iterator[None]:
        """In train.log, while the block lasts."""
        with closing(logging.FileHandler(self.path / "train.log")) as handler:
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            log.addHandler(handler)
            try:
                yield
            finally:
                log.removeHandler(handler)

    def check(self, config: TrainConfig, data: Mapping[str, Any]) -> bool:
        """Refuses a folder that holds another run. Says whether it holds this one.

        `data` holds what else decides the result: the fingerprints, and the clipping.
        """
        # DeepSpeed would take it for a pattern on resuming.
        if re.search(r"[*?[]", str(self.path)):
            raise OfaxError(f"{self.path} has *, ? or [ in it. Choose another --out.")
        started = is_run(self.path)
        refuse_to_take_over(self.path, RUN_FILE, _WRITTEN)
        differing = self._differences(config, data) if started else []
        if differing and self.has_progress():
            message = (
                f"{self.path} holds a run that differs from this one:{abridge(differing)}\n"
                "Restore those to resume it, or give another --out to start a new run."
            )
            if self.model.exists() and config.max_steps != self.settings()["max_steps"]:
                message += self._about_its_length(config)
            raise OfaxError(message)
        return started and not differing

    def _about_its_length(self, config: TrainConfig) -> str:
        if not (reason := self._why_length_is_fixed(config)):
            return ""
        return f"\n{reason} To train on from its weights, give --model {self.path} and a new --out."

    def open(self, config: TrainConfig, data: Mapping[str, Any]) -> None:
        """Starts a run here, or goes on with the one that `config` describes."""
        if not self.check(config, data):
            identity = {"format_version": FORMAT_VERSION, "id": uuid.uuid4().hex, "finished": False}
            write_json(self.path / RUN_FILE, {**identity, **data, "chosen": left_to_ofax(config)})
        elif config.max_steps != self.settings()["max_steps"]:
            self.update(finished=False, lengthened_at=self._newest_checkpoint())
        write_json(self.path / "config.json", config.as_json())
        if not self.info()["finished"]:
            self.update(versions=_versions(), commit=_commit())

    def note_code(self, functions: Mapping[str, str], step: int) -> None:
        """Records the fingerprints of the user's functions, with which training goes on from
        `step`. A paused run may have one mended, and a finished one must not pass for the new one.
        """
        info = self.info()
        history = info.get("code", [])
        latest = history[-1]["functions"] if history else {}
        changed = [name for name in latest if differ(latest[name], functions.get(name, ""))]
        if changed and info["finished"]:
            raise OfaxError(
                f"{self.path} was trained with another version of {', '.join(changed)}: its code, "
                "or a value that it reads, has changed. Give another --out to train with this one."
            )
        if changed and step:
            log.warning(
                f"The reward {', '.join(changed)} has changed. Steps up to {step:,} were trained "
                f"with the earlier one, and {self.path / 'run.json'} records that."
            )
        if functions and (changed or not history) and not info["finished"]:
            earlier = [entry for entry in history if entry["after_step"] < step]
            self.update(code=[*earlier, {"after_step": step, "functions": dict(functions)}])

    def code_changes(self) -> list[int]:
        """The steps after which one of the user's functions was changed."""
        return [entry["after_step"] for entry in self.info().get("code", [])[1:]]

    def settings(self) -> dict[str, Any]:
        path = self.path / "config.json"
        return read_stored_object(path) if path.exists() else {}

    def choices(self) -> dict[str, Any]:
        """What the last start settled for the settings that are left to the hardware."""
        hardware = self.info().get("hardware", {})
        if hardware and "micro_batch_size" not in hardware:
            received = read_stored_object(self.path / "ds_config.json")
            return {**hardware, "micro_batch_size": received["train_micro_batch_size_per_gpu"]}
        return hardware

    def _differences(self, config: TrainConfig, data: Mapping[str, Any]) -> list[str]:
        info = self.info()
        stored = self.settings()
        if stored and self.has_progress() and not self._why_length_is_fixed(config):
            stored["max_steps"] = config.max_steps
        found = differences(config, stored)
        if info["gradient_clipping"] != data["gradient_clipping"]:
            found.append(f"gradient_clipping was {info['gradient_clipping']}")
        for name in sorted({*data["splits"], *info["splits"]}):
            before = info["splits"].get(name)
            if before != data["splits"].get(name) and not name.endswith("/test"):
                found.append(f"the {name} data has changed (its fingerprint was {before!s:.12})")
        return found

    def rows(self, name: str) -> list[dict[str, Any]]:
        return self.rows_from(name, 0)[0]

    def rows_from(self, name: str, offset: int) -> tuple[list[dict[str, Any]], int]:
        return read_whole_lines(self.path / name, offset)

    def append(self, name: str, row: Mapping[str, Any]) -> None:
        with open_for_writing(self.path / name, "a") as file:
            file.write(json.dumps(row, allow_nan=False).encode() + b"\n")

    def rewind(self, step: int) -> None:
        """Forgets the lines after `step`, which are about to be computed again."""
        for name in (STEPS, VALIDATIONS):
            write_json_lines(
                self.path / name, [row for row in self.rows(name) if row["step"] <= step]
            )

    def sync_logs(self) -> None:
        """A checkpoint must never be on disk without the lines that came before it."""
        for name in (STEPS, VALIDATIONS):
            sync(self.path / name)


def finite(value: float) -> float | None:
    """A value as the logs hold it: JSON has no NaN."""
    return value if math.isfinite(value) else None


def _versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    return {"python": platform.python_version(), **versions}


def _commit() -> str | None:
    """The commit of ofax's own checkout, if it runs from one."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", os.fspath(root), "describe", "--always", "--dirty", "--abbrev=40"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
    except FileNotFoundError:
        return None
