"""A run's model into MLflow's registry."""

import os
from pathlib import Path

from ofax.errors import OfaxError
from ofax.jobs import Location, job
from ofax.tracking.registry import Registration
from trainer.run.folder import RunFolder
from trainer.run.registration import register_run


@job
def register(
    run: Location,
    *,
    name: str,
    alias: str | None = None,
    if_better: bool = False,
    data: Location | None = None,
) -> Registration:
    """Registers a run's model, with its scores. The same weights get the same version again."""
    if if_better and not alias:
        raise OfaxError("--if-better decides whether an alias moves. Name one with --alias.")
    shards = os.fspath(data) if data else None
    return register_run(RunFolder(Path(run)), name, alias, if_better=if_better, data=shards)
