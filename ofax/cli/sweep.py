"""Searches learning rate, batch size and other settings with Ray Tune, and logs to MLflow. Steps
and intervals refer to the smallest batch size. The same command resumes an interrupted sweep.
"""

import argparse

from tuning.flags import add_sweep_flags, sweep_settings

add_arguments = add_sweep_flags


def run(arguments: argparse.Namespace) -> None:
    settings = sweep_settings(arguments)

    from tuning.driver import sweep

    sweep(*settings)
