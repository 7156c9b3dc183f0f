"""How long `ofax review` takes to its first row: alone, and beside shards of 10,000 pictures."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import ofax
from benchmarks.spots import spots
from ofax.common.console import show
from ofax.common.csv_files import format_table

_PICTURES = 10_000


def seconds_to_the_first_row(folder: Path, count: int, *flags: str) -> float:
    header = ["image", "question", "choices", "predicted_answer", "predicted_explanation"]
    rows = (
        [f"{n % _PICTURES}.png", f"Is it {n}?", '["yes", "no"]', "yes", "it is", n % 997 / 997]
        for n in range(count)
    )
    (folder / "answers.csv").write_text(format_table([*header, "confidence"], rows))
    command = [sys.executable, "-m", "ofax", "review", str(folder / "answers.csv"), "--port", "0"]
    began = time.perf_counter()
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().split()[-1]
            kind = {"Content-Type": "application/json"}
            request = urllib.request.Request(f"{address}/next", b'{"reviewer": "me"}', kind)
            assert json.load(urllib.request.urlopen(request))["left"] == count
            return time.perf_counter() - began
        finally:
            server.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = spots(folder / "photos", _PICTURES)
        data = ofax.shard(task="mine", source=rows, images=folder / "photos", out=folder / "shards")
        for count in (100, 10_000):
            alone = seconds_to_the_first_row(folder, count)
            with_data = seconds_to_the_first_row(folder, count, "--data", str(data.folder))
            show(f"{count:,} rows: {alone:.2f} s, and {with_data:.2f} s with --data")


if __name__ == "__main__":
    main()
