"""The entry for launchers: `deepspeed trainer/main.py --task combined`, torchrun or srun."""

import argparse
import sys

from ofax.cli.flags import Parser
from ofax.cli.train import add_arguments, run
from ofax.common.console import run_command


def main() -> int:
    parser = Parser(description="Fine-tune a model to answer and explain.")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # The launcher's.
    add_arguments(parser, under_launcher=True)
    return run(parser.parse())


if __name__ == "__main__":
    sys.exit(run_command(main))
