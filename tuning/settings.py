"""A sweep's own settings."""

from typing import Literal

from pydantic import Field, PositiveInt

from ofax.common.config import Config

AXES = ("lr", "batch_size", "temperature")
"""The settings that take several values by their own names. Any other takes them with --vary."""


class SweepConfig(Config):
    """The search."""

    trials: PositiveInt | None = None
    """How many trials to run. A range needs it; a grid runs whole without it."""

    metric: str = "score"
    """What to optimise: score, accuracy or loss, or one task's, such as vcr/accuracy."""

    ranks_per_trial: PositiveInt = 1
    """Above 1, each trial is a DeepSpeed job that Ray Train places."""

    cpus_per_rank: float | None = Field(None, ge=0.1)
    """What Ray reserves for each rank. Default: 1, and with a GPU one more for each of its loader's
    workers, as far as the nodes have them."""

    gpus_per_rank: Literal[0, 1] | None = None
    """Default: 1 if the cluster has GPUs."""

    address: str | None = None
    """A Ray cluster to join. Default: RAY_ADDRESS, or else an embedded Ray on loopback."""
