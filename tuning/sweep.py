"""Searches learning rate, batch size and other settings with Ray Tune, and logs to MLflow.

--max-steps, --warmup-steps and --eval-every refer to the smallest batch size: every trial sees the
same number of examples. The same command resumes an interrupted sweep.
"""

import sys

from ofax.cli.flags import Parser
from ofax.cli.sweep import add_arguments, run
from ofax.common.console import run_command


def main() -> None:
    parser = Parser(description=__doc__)
    add_arguments(parser)
    run(parser.parse())


if __name__ == "__main__":
    sys.exit(run_command(main))
