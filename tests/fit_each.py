"""Fits each config in a JSON list on two ranks, which it starts unless a launcher has."""

import json
import os
import sys
from pathlib import Path

from ofax.common.console import run_command
from trainer.distributed.launch import launch, run_rank


def fit_each(plan):
    from trainer.loop import fit
    from trainer.settings.config import TrainConfig

    for values in json.loads(Path(plan).read_text()):
        fit(TrainConfig.model_validate(values))


def main():
    from tests.fit_each import fit_each  # Under a name by which the ranks can find it.

    plan = sys.argv[-1]
    run_rank(fit_each, plan) if "RANK" in os.environ else launch(2, fit_each, plan)


if __name__ == "__main__":
    sys.exit(run_command(main))
