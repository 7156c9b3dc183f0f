"""Flips one label in twenty, and counts those that `audit labels` puts in the first tenth."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent.parent))

import ofax
from benchmarks.no_flags import SMOLVLM
from benchmarks.spots import spots
from ofax.common.console import run_command, show
from ofax.common.text import open_text


def flip(rows: list[dict[str, Any]], seed: int = 0) -> set[str]:
    """Each flipped row gets the answer and the reason of another with its question."""
    chance = random.Random(seed)
    for number, row in enumerate(rows):
        row.setdefault("id", str(number))
        row.pop("evidence", None)
    flipped = chance.sample(rows, len(rows) // 20)
    for row in flipped:
        alike = [other for other in rows if other["question"] == row["question"]]
        donor = chance.choice([other for other in alike if other["answer"] != row["answer"]])
        row.update(answer=donor["answer"], explanation=donor["explanation"])
    return {row["id"] for row in flipped}


def in_the_first_tenth(audit: dict[str, Any], flipped: set[str]) -> int:
    return sum(row["id"] in flipped for row in audit["rows"][: len(audit["rows"]) // 10])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=Path, help="A folder with rows.jsonl and images/.")
    parser.add_argument(
        "--out", type=Path, help="Keeps the work, so that the same command resumes."
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = arguments.out or Path(name)
        if arguments.cells:
            with open_text(arguments.cells / "rows.jsonl") as file:
                rows = list(map(json.loads, file))
            images, model = arguments.cells / "images", SMOLVLM
        else:
            images, model = scratch / "photos", "nano"
            rows = spots(images, 600)
        flipped = flip(rows)
        data = ofax.shard(task="mine", source=rows, images=images, out=scratch / "shards")
        audit = ofax.audit("labels", model=model, data=data, out=scratch / "audit")
    found = in_the_first_tenth(audit, flipped)
    show(f"{found} of {len(flipped)} flipped labels are in the first tenth. {audit['conclusion']}")


if __name__ == "__main__":
    sys.exit(run_command(main))
