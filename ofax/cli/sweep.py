"""Searches learning rate, batch size and other settings with Ray Tune, and logs to MLflow. Steps
and intervals refer to the smallest batch size. The same command resumes an interrupted sweep.
"""

import argparse

from ofax.cli.flags import add_flags, add_training_flags, given_settings
from ofax.common.config import flag_of
from ofax.errors import OfaxError
from trainer.settings.config import TrainConfig
from tuning.settings import AXES, SweepConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    own = add_training_flags(parser, without=(*AXES, "stop_after", "test", "profile"))
    for name in AXES:
        doubling = " A range doubles from LOW." if name == "batch_size" else ""
        own.add_argument(
            flag_of(name),
            dest=f"axis_{name}",
            nargs="+",
            metavar="VALUE",
            help=f"Values, or one range LOW:HIGH.{doubling}",
        )
    own.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="SETTING=VALUES",
        help="Search another setting too: dropout=0,0.1 or weight-decay=0.001:0.1.",
    )
    add_flags(parser, SweepConfig)


def run(arguments: argparse.Namespace) -> None:
    from ofax.jobs.sweep import sweep

    vary = {}
    for text in arguments.vary:
        name, _, values = text.partition("=")
        if not values:
            raise OfaxError(f"--vary {text} gives no values. Write it as --vary dropout=0,0.1.")
        vary[name] = values.split(",")
    axes = {name: getattr(arguments, f"axis_{name}") for name in AXES}
    settings = given_settings(arguments, TrainConfig) | given_settings(arguments, SweepConfig)
    sweep(config=arguments.config, vary=vary, **axes, **settings)
