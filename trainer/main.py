"""The entry for launchers: `deepspeed trainer/main.py --task combined`, or torchrun."""

import argparse
import sys

from ofax.console import run_command
from trainer.flags import Parser, add_training_flags, training_config


def main() -> int:
    parser = Parser(description="Fine-tune a model to answer and explain.")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # The launcher's.
    add_training_flags(parser)
    config = training_config(parser.parse())

    from trainer.job import train
    from trainer.launch import run_rank

    return run_rank(train, config)


if __name__ == "__main__":
    sys.exit(run_command(main))
