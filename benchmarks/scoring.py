"""What scoring costs on awkward tables, over what it costs on plain ones of as many rows."""

import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from statistics import median

from PIL import Image

import ofax
from ofax.common.console import only_bars_and_warnings, run_command, table
from ofax.common.images import encode_image
from ofax.evaluation.reporting.scores import render_scores

_REPEATS = 3
_ROWS = 1000
_TEST_ROWS = 2000


def _table(choices: int = 4, longest_cell: int = 5) -> list[dict[str, object]]:
    names = [f"bird {n}" for n in range(choices)]
    return [
        {
            "image": f"{n}.jpg",
            "choices": names,
            "answer": names[n % choices],
            "predicted_answer": f"other {n}" if n % 2 else names[n % choices],
            "site": "north" if n else "x" * longest_cell,
        }
        for n in range(_ROWS)
    ]


def _seconds_with_choices(count: int) -> float:
    rows = _table(choices=count)
    began = time.perf_counter()
    render_scores(ofax.score(rows, metrics=[]))
    return time.perf_counter() - began


def _megabytes_with_a_cell_of(length: int) -> float:
    rows = _table(longest_cell=length)
    tracemalloc.start()
    render_scores(ofax.score(rows, metrics=[], by="site"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def _seconds_with_pictures(count: int) -> float:
    """Scores the test rows of shards that hold ten times as many."""
    pictures = [encode_image(Image.effect_noise((64, 64), 50)) for _ in range(count)]
    rows = [
        {
            "id": f"q{n}",
            "image": pictures[n % count],
            "question": f"{n}?",
            "answer": "yes",
            "split": "test" if n < _TEST_ROWS else "train",
        }
        for n in range(10 * _TEST_ROWS)
    ]
    said = [{"id": f"q{n}", "answer": "yes"} for n in range(_TEST_ROWS)]
    with tempfile.TemporaryDirectory() as out:
        data = ofax.shard(task="mine", source=rows, out=out)
        began = time.perf_counter()
        ofax.score(said, data=data, metrics=[])
        return time.perf_counter() - began


_CASES: dict[str, tuple[Callable[[int], float], int, int]] = {
    "seconds with 1,000 choices, over 4": (_seconds_with_choices, 1000, 4),
    "MB with a cell of 100,000 characters, over 5": (_megabytes_with_a_cell_of, 100_000, 5),
    "seconds with rows about 1 picture, over 1,000": (_seconds_with_pictures, 1, 1000),
}


def main() -> None:
    lines = []
    with only_bars_and_warnings():
        _seconds_with_choices(4)  # It imports what the others need.
        for name, (measure, awkward, plain) in _CASES.items():
            turns = [(measure(awkward), measure(plain)) for _ in range(_REPEATS)]
            ratios = [first / second for first, second in turns]
            figures = [*map(median, zip(*turns, strict=True)), median(ratios)]
            lines.append([name, *(f"{x:.2f}" for x in (*figures, min(ratios), max(ratios)))])
    print(table(["case", "awkward", "plain", "ratio", "lowest", "highest"], lines))


if __name__ == "__main__":
    sys.exit(run_command(main))
