"""Each rank's measured peak memory beside `ofax plan`'s estimate, under each ZeRO stage.

Every run takes two steps, saves, exports, and then resumes for a third. Flags that this script
does not know go to both commands.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from ofax.console import table


def ofax(*arguments: object) -> str:
    command = [str(Path(sys.executable).with_name("ofax")), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="base")
    parser.add_argument("--stages", nargs="+", default=["1", "2", "3"])
    parser.add_argument("--data", help="Shards. Default: the demo's.")
    arguments, extra = parser.parse_known_args()
    rows = []
    for stage in arguments.stages:
        with tempfile.TemporaryDirectory() as scratch:
            if not arguments.data:
                ofax("demo", "--data-only", "--out", scratch)
            flags = [
                "--task",
                "combined",
                "--data",
                arguments.data or f"{scratch}/shards",
                "--ranks",
                2,
            ]
            flags += [
                "--model",
                arguments.model,
                "--from-scratch",
                "--resolution",
                224,
                "--precision",
                "fp32",
            ]
            flags += [
                "--batch-size",
                4,
                "--micro-batch-size",
                1,
                "--max-steps",
                3,
                "--warmup-steps",
                3,
            ]
            flags += ["--eval-every", 0, "--zero-stage", stage, "--out", f"{scratch}/run", *extra]
            plan = json.loads(ofax("plan", *flags, "--memory-gb", 12, "--json"))["stages"][stage][
                "memory_gb"
            ]
            for phase, pause in (("train", ["--stop-after", 2]), ("resume", [])):
                ofax("train", *flags, *pause)
                peaks = json.loads(Path(scratch, "run/run.json").read_text())["peak_memory_gb"]
                figures = [f"{value:.2f}" for value in (*peaks, plan, plan / max(peaks))]
                rows.append([arguments.model, stage, phase, *figures])
    print(
        table(
            ["model", "stage", "phase", "rank 0 GiB", "rank 1 GiB", "plan GiB", "plan / peak"],
            rows,
            3,
        )
    )


if __name__ == "__main__":
    main()
