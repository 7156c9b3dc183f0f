"""What self-labelling gains on the demo's VQA-X, with nine explanations in ten removed."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import ofax
from ofax.common.console import run_command
from ofax.evaluation.reporting.systems import render_systems
from ofax.jobs.score import table
from ofax.readers.scenes import draw_dataset
from trainer.settings.recipes import DEMO

METRICS = ("rouge_l", "cider")


def sparse_shards(folder: Path, seed: int) -> Path:
    draw_dataset(folder / "source", seed)
    path, rng = folder / "source/vqax/train_x.json", random.Random(seed)
    rows = json.loads(path.read_text())
    for row in rng.sample(rows, len(rows) * 9 // 10):
        row["explanation"] = []
    path.write_text(json.dumps(rows))
    return ofax.shard(task="vqax", source=path.parent, out=folder / "shards").folder


def one_seed(folder: Path, seed: int, steps: int) -> dict[str, Path]:
    """Each system's evaluation. The second run starts from random weights, as the first did."""
    recipe: dict[str, Any] = {**DEMO, "task": "vqax", "seed": seed, "max_steps": steps}
    recipe |= {"eval_every": 0, "test": False}
    data = sparse_shards(folder, seed)
    first = ofax.train(**recipe, data=data, out=folder / "first").model
    print(ofax.label(model=first, data=data, task="vqax", out=folder / "labelled")["tasks"])
    again = ofax.train(**recipe, data=folder / "labelled", out=folder / "again").model
    systems = {"unlabelled": (first, False), "asked-on": (first, True), "labelled": (again, False)}
    for name, (model, ask_why) in systems.items():
        test: dict[str, Any] = {"data": data, "task": "vqax", "split": "test", "metrics": ()}
        ofax.evaluate(model=model, **test, out=folder / "eval" / name, ask_why=ask_why)
    return {name: folder / "eval" / name for name in systems}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs = [one_seed(Path(scratch, str(s)), s, arguments.steps) for s in range(arguments.seeds)]
        systems = {name: [run[name] for run in runs] for name in runs[0]}
        print(render_systems(table(systems, metrics=METRICS), "text", "unfiltered"))


if __name__ == "__main__":
    raise SystemExit(run_command(main))
