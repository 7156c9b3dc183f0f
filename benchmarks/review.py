"""How long `ofax review` takes from its start to its first row, for a table of 10,000."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from benchmarks.spots import spots
from ofax.common.console import show
from ofax.common.csv_files import format_table

_PICTURES = 100


def seconds_to_the_first_row(folder: Path, count: int) -> float:
    header = ["image", "question", "choices", "predicted_answer", "predicted_explanation"]
    rows = (
        [f"{n % _PICTURES}.png", f"Is it {n}?", '["yes", "no"]', "yes", "it is", n % 997 / 997]
        for n in range(count)
    )
    (folder / "answers.csv").write_text(format_table([*header, "confidence"], rows))
    command = [sys.executable, "-m", "ofax", "review", str(folder / "answers.csv"), "--port", "0"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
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
        spots(Path(name, "photos"), _PICTURES)
        for count in (100, 10_000):
            show(f"{count:,} rows: {seconds_to_the_first_row(Path(name), count):.2f} s")


if __name__ == "__main__":
    main()
