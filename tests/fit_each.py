"""A launcher script for tests: fits each config in a JSON list."""

import json
import sys
from pathlib import Path

from ofax.console import configure
from trainer.config import TrainConfig
from trainer.loop import fit
from trainer.ranks import leave

if __name__ == "__main__":
    configure()
    for values in json.loads(Path(sys.argv[-1]).read_text()):
        fit(TrainConfig.model_validate(values))
    leave()
