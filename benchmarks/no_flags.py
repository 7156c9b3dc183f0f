"""What `ofax.train` reaches when it is told only a task, the data and a model."""

import argparse
import contextlib
import json
import random
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import ofax
from benchmarks.spots import spots
from ofax.common.console import run_command, show
from ofax.common.text import open_text

TUTORIAL = Path(__file__).parent.parent / "docs/tutorial.md"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def trained_and_tested(rows: Any, images: Path, model: str, scratch: Path) -> None:
    data = ofax.shard(task="mine", source=rows, images=images, out=scratch / "shards")
    run = ofax.train(task="mine", data=data, model=model, out=scratch / "run")
    scores = ofax.evaluate(
        model=run.model,
        data=data,
        task="mine",
        split="test",
        out=scratch / "test",
        metrics=["pointing", "boxes_found"],
    )
    seen = run.step * sum(run.history[0]["examples"].values())
    found = {name: scores["tasks"]["mine"].get(name) for name in ("guess", "boxes")}
    show(f"It saw {seen:,} rows. On the test rows: {json.dumps(found)}")


def cells(folder: Path, scratch: Path, *, with_boxes: bool) -> None:
    with open_text(folder / "rows.jsonl") as file:
        rows = list(map(json.loads, file))
    if not with_boxes:
        rows = [{name: cell for name, cell in row.items() if name != "evidence"} for row in rows]
    trained_and_tested(rows, folder / "images", SMOLVLM, scratch)


def tutorials_rows(scratch: Path) -> list[dict[str, Any]]:
    """Runs its first block, which draws the welds."""
    names: dict[str, Any] = {}
    with contextlib.chdir(scratch):
        exec(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(), re.DOTALL)[0], names)
    return names["rows"]


def shuffled_welds(seeds: range, scratch: Path) -> None:
    rows = tutorials_rows(scratch)
    ahead = 0
    for seed in seeds:
        others = random.Random(seed).sample(rows, len(rows))
        table = [other | {"image": row["image"]} for row, other in zip(rows, others, strict=True)]
        out = scratch / str(seed)
        data = ofax.shard(task="mine", source=table, images=scratch / "photos", out=out / "shards")
        run = ofax.train(task="mine", data=data, model="nano", seed=seed, out=out / "run")
        ahead += run.guesses["mine"]["ahead"]
        show(f"Seed {seed}, {run.step:,} steps. {run.verdict}")
    show(f"{ahead} of {len(seeds)} runs were said to be ahead.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=("cells", "cells-boxes", "spots", "welds", "shuffled"))
    parser.add_argument("--cells", type=Path, help="A folder with rows.jsonl and images/.")
    parser.add_argument("--seeds", type=int, nargs=2, default=(0, 20), metavar=("FROM", "TO"))
    arguments = parser.parse_args()
    if arguments.case.startswith("cells") and not arguments.cells:
        parser.error("Give --cells.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if arguments.case.startswith("cells"):
            cells(arguments.cells, scratch, with_boxes=arguments.case == "cells-boxes")
        elif arguments.case == "spots":
            trained_and_tested(spots(scratch / "photos"), scratch / "photos", "nano", scratch)
        elif arguments.case == "welds":
            trained_and_tested(tutorials_rows(scratch), scratch / "photos", "nano", scratch)
        else:
            shuffled_welds(range(*arguments.seeds), scratch)


if __name__ == "__main__":
    sys.exit(run_command(main))
