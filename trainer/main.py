"""The entry for launchers: `deepspeed trainer/main.py --task combined`, torchrun or srun."""

import argparse
import sys

from ofax.common.console import run_command
from trainer.command import add_arguments, run
from trainer.flags import Parser


def main() -> int:
    parser = Parser(description="Fine-tune a model to answer and explain.")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # The launcher's.
    add_arguments(parser)
    return run(parser.parse(), ranks=1)


if __name__ == "__main__":
    sys.exit(run_command(main))
