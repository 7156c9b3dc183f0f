"""What a user's table costs: finding copies among its photos, and many rows about one picture."""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from PIL import Image

import ofax
from ofax.common.console import only_bars_and_warnings, run_command, table
from ofax.jobs.splits import Selection

_REPEATS = 3


def _write_photos(originals: list[Path], count: int, folder: Path) -> list[dict[str, Any]]:
    """Each is another part of a real photo, at 640 x 480."""
    rng = random.Random(0)
    for number in range(count):
        with Image.open(rng.choice(originals)) as image:
            left, top = (rng.uniform(0, side / 2) for side in image.size)
            part = (left, top, left + image.width / 2, top + image.height / 2)
            image.convert("RGB").resize((640, 480), box=part).save(
                folder / f"{number}.jpg", quality=90
            )
    return [{"image": f"{n}.jpg", "question": "Sound?", "answer": "yes"} for n in range(count)]


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _sharding(rows: list[dict[str, Any]], images: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        return _seconds(lambda: ofax.shard(task="mine", source=rows, images=images, out=out))


def _without_copies(rows: list[dict[str, Any]], images: Path) -> float:
    with mock.patch("sharding.writer.PUBLISHED", ["mine"]):  # Only there does it seek none.
        return _sharding(rows, images)


def _reading_rows(picture: bytes, questions: int) -> float:
    rows = [{"image": picture, "question": f"{n}?", "answer": "yes"} for n in range(questions)]
    with tempfile.TemporaryDirectory() as out:
        (dataset,) = Selection(ofax.shard(task="mine", source=rows, out=out)).open().values()
        places = random.Random(0).choices(range(questions), k=2000)
        return _seconds(lambda: [dataset[place] for place in places])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="A folder of real JPEGs, at any depth.")
    parser.add_argument("--count", type=int, default=10_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, only_bars_and_warnings():
        folder = Path(scratch)
        rows = _write_photos(sorted(arguments.photos.rglob("*.jpg")), arguments.count, folder)
        quarter = rows[: len(rows) // 4]
        picture = (folder / "0.jpg").read_bytes()
        _sharding(quarter, folder)  # It imports what the others need.
        cases: dict[str, Callable[[], tuple[float, float]]] = {
            "seeking copies, over not": lambda: (
                _sharding(rows, folder),
                _without_copies(rows, folder),
            ),
            "all photos, over a quarter": lambda: (
                _sharding(rows, folder),
                _sharding(quarter, folder),
            ),
            "a row of 20,000 about a picture, over one of 200": lambda: (
                _reading_rows(picture, 20_000),
                _reading_rows(picture, 200),
            ),
        }
        lines = []
        for name, case in cases.items():
            turns = [case() for _ in range(_REPEATS)]
            ratios = [first / second for first, second in turns]
            figures = [
                *map(median, zip(*turns, strict=True)),
                median(ratios),
                min(ratios),
                max(ratios),
            ]
            lines.append([name, *(f"{value:.2f}" for value in figures)])
    print(table(["case", "seconds", "against", "ratio", "lowest", "highest"], lines))


if __name__ == "__main__":
    sys.exit(run_command(main))
