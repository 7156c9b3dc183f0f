"""Searches learning rate, batch size and other settings with Ray Tune, and logs to MLflow.

--max-steps, --warmup-steps and --eval-every refer to the smallest batch size: every trial sees the
same number of examples. The same command resumes an interrupted sweep.
"""

import sys

from ofax.common.console import run_command
from trainer.flags import Parser
from tuning.flags import add_sweep_flags, sweep_settings


def main() -> None:
    parser = Parser(description=__doc__)
    add_sweep_flags(parser)
    settings = sweep_settings(parser.parse())

    from tuning.driver import sweep

    sweep(*settings)


if __name__ == "__main__":
    sys.exit(run_command(main))
