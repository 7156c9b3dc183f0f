"""A sweep's own settings, and its command line."""

import argparse
import os
from pathlib import Path
from typing import Literal

from pydantic import Field, PositiveInt

from ofax.common.config import Config
from ofax.errors import OfaxError
from trainer.data import in_steps, open_data
from trainer.flags import add_settings, add_training_flags, given_settings, training_config
from tuning.space import Space, parse_axis

_AXES = ("lr", "batch_size", "temperature")


class SweepConfig(Config):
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


def add_sweep_flags(parser: argparse.ArgumentParser) -> None:
    for name in _AXES:
        text = "Values, or one range LOW:HIGH." + " A range doubles from LOW." * (
            name == "batch_size"
        )
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            dest=f"axis_{name}",
            nargs="+",
            metavar="VALUE",
            help=text,
        )
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="SETTING=VALUES",
        help="Search another setting too: dropout=0,0.1 or weight-decay=0.001:0.1.",
    )
    add_settings(parser, SweepConfig)
    add_training_flags(parser, without=(*_AXES, "stop_after", "test", "profile"))


def sweep_settings(arguments: argparse.Namespace) -> tuple[Space, SweepConfig]:
    base = training_config(arguments, task="combined", out="runs/sweep").replace(stop_after=None)
    words = {"lr": [str(base.lr)], "batch_size": [str(base.batch_size)]}
    words |= {name: given for name in _AXES if (given := getattr(arguments, f"axis_{name}"))}
    for text in arguments.vary:
        name, _, values = text.partition("=")
        if not values:
            raise OfaxError(f"--vary {text} gives no values. Write it as --vary dropout=0,0.1.")
        words[name.replace("-", "_")] = values.split(",")
    # Workers run in other folders.
    paths = {
        name: getattr(base, name)
        for name in ("out", "data", "model", "deepspeed_config", "cache_dir", "exclude")
    }
    local = {
        name: path
        for name, path in paths.items()
        if path and (isinstance(path, Path) or Path(path).exists())
    }
    base = base.replace(**{name: str(Path(path).resolve()) for name, path in local.items()})
    own = {
        "address": os.environ.get("RAY_ADDRESS") or None,
        **given_settings(arguments, SweepConfig),
    }
    space = Space(base, {name: parse_axis(name, values, base) for name, values in words.items()})
    if base.epochs:
        smallest = base.replace(batch_size=space.batch_sizes[0])
        space = Space(in_steps(smallest, open_data(smallest)), space.axes)
    return space, SweepConfig.parse(own, "the flags")
