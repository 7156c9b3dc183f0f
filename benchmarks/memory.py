"""Each rank's measured peak memory beside `ofax plan`'s estimate, under each ZeRO stage.

Every run takes two steps, saves, exports, and then resumes for a third. Flags that this script
does not know go to both commands.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ofax.common.console import table
from ofax.models.ofa.config import SIZES

_SHORT_RUN = (
    "--task combined --ranks 2 --precision fp32 --batch-size 4 "
    "--micro-batch-size 1 --max-steps 3 --warmup-steps 3 --eval-every 0"
)


def ofax(*arguments: str) -> str:
    command = [str(Path(sys.executable).with_name("ofax")), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def measure(stage: str, flags: list[str], out: Path) -> Iterator[list[str]]:
    flags = [*_SHORT_RUN.split(), *flags, f"--zero-stage={stage}", f"--out={out}"]
    plan = json.loads(ofax("plan", *flags, "--memory-gb=12", "--json"))
    estimate = plan["stages"][stage]["memory_gb"]
    for phase, pause in (("train", ["--stop-after=2"]), ("resume", [])):
        ofax("train", *flags, *pause)
        peaks = json.loads((out / "run.json").read_text())["peak_memory_gb"]
        each = ", ".join(f"{peak:.2f}" for peak in peaks)
        yield [stage, phase, each, f"{estimate:.2f}", f"{estimate / max(peaks):.2f}"]
    shutil.rmtree(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="base")
    parser.add_argument("--stages", nargs="+", default=["1", "2", "3"])
    parser.add_argument("--data", help="Shards. Default: the demo's.")
    arguments, extra = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.data:
            ofax("demo", "--data-only", f"--out={scratch}/demo")
        data, out = arguments.data or f"{scratch}/demo/shards", Path(scratch, "run")
        random_start = ["--from-scratch", "--resolution=224"] * (arguments.model in SIZES)
        flags = [f"--data={data}", f"--model={arguments.model}", *random_start, *extra]
        rows = [row for stage in arguments.stages for row in measure(stage, flags, out)]
    print(table(["stage", "phase", "ranks' GiB", "plan GiB", "plan / peak"], rows, 2))


if __name__ == "__main__":
    main()
