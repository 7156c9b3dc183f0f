"""What sharing a picture gains: SmolVLM-256M with LoRA, on the rows of a few e-SNLI-VE pictures.

`evaluate` is set against the last release that read each row's picture anew, which git provides.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.trl_peer import BATCH, MODEL, RANK, OursOnChats, Trl, require_agreement
from benchmarks.turns import line, started
from datasets_wds.stream import stream
from ofax.audits.exclusions import write_exclusions
from trainer.data import open_data
from trainer.settings.config import TrainConfig, resolve

PICTURES = 4
EVALUATED_ROWS = 64
RELEASE = "daeeeee"
_EVALUATING = """
import sys, time, ofax
model, data, out, precision, rows = sys.argv[1:]
for turn in ("cold", "cached"):
    began = time.perf_counter()
    ofax.evaluate(
        model=model, data=data, task="esnlive", split="test", out=f"{out}/{turn}", limit=int(rows),
        image_tiles=2, rank_answers=True, max_new_tokens=32, metrics=[], precision=precision,
        cache_dir=f"{out}/cache",
    )
print(time.perf_counter() - began)
"""


def _few_pictures(scratch: Path, precision: str) -> tuple[TrainConfig, int]:
    """And the steps of an epoch. They range from pictures with few rows to those with many."""
    settings = {"task": "esnlive", "data": str(scratch / "shards"), "model": MODEL, "lora": RANK}
    settings |= {"batch_size": BATCH, "micro_batch_size": BATCH, "precision": precision}
    settings |= {"fit_schedule": False, "eval_every": 0, "label_smoothing": 0, "workers": 0}
    config = resolve(settings)
    train = open_data(config).train["esnlive"]
    sizes = train.rows_of_each_record()
    typical = sizes.argsort(kind="stable")[
        [(2 * n + 1) * len(sizes) // (2 * PICTURES) for n in range(PICTURES)]
    ]
    kept = [row for row in range(len(train)) if train.record_of(row) in typical]
    steps = len(kept) // BATCH
    rest = (
        example for row, example in enumerate(stream(train)) if row not in kept[: steps * BATCH]
    )
    write_exclusions(scratch / "others.csv", (("esnlive", example.id) for example in rest))
    return config.replace(exclude=scratch / "others.csv"), steps


def training(scratch: Path, precision: str, *, with_trl: bool) -> Iterator[dict[str, Any]]:
    """Each figure is for a whole epoch, since steps differ in their number of pictures."""
    few, steps = _few_pictures(scratch, precision)
    for tiles in (2,) if with_trl else (2, 1):
        config = few.replace(image_tiles=tiles, cache_dir=scratch / f"cache-{with_trl}")
        name = f"{tiles}-{with_trl}"
        together = config.replace(rows_per_picture=BATCH, out=scratch / f"together-{name}")
        apart = config.replace(out=scratch / f"apart-{name}", frozen_fp32=with_trl or None)
        with ExitStack() as stack:
            ours = stack.enter_context(started(OursOnChats, together))
            other = stack.enter_context(started(Trl if with_trl else OursOnChats, apart))
            for side in (ours, other):
                side("start_training")
            if with_trl:
                require_agreement(
                    {"ofax": ours("first_loss"), "TRL": other("first_loss")}, precision
                )
            else:
                for step in range(steps):  # It fills the cache.
                    ours("train", step)
                other("train", 0)
            turns = [[side("train", step)[0] for side in (ours, other)] for step in range(steps)]
            peaks = [[side("memory")] for side in (ours, other)]
        case = "a first epoch (TRL)" if with_trl else "a cached epoch (rows apart)"
        totals = ([sum(seconds)] for seconds in zip(*turns, strict=True))
        yield line(f"{case}, {tiles} tile(s)", "s", *totals) | {"notes": {"rows": steps * BATCH}}
        yield line(f"its memory, {tiles} tile(s)", "GiB", *peaks)


def evaluating(scratch: Path, precision: str) -> Iterator[dict[str, Any]]:
    root, released = Path(__file__).parent.parent, scratch / RELEASE
    released.mkdir()
    archive = subprocess.run(["git", "archive", RELEASE], cwd=root, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], cwd=released, input=archive.stdout, check=True)

    def seconds(code: Path) -> list[float]:
        arguments = (
            MODEL,
            scratch / "shards",
            scratch / f"by-{code.name}",
            precision,
            EVALUATED_ROWS,
        )
        command = [sys.executable, "-c", _EVALUATING, *map(str, arguments)]
        variables = os.environ | {"PYTHONPATH": str(code)}
        printed = subprocess.run(
            command, cwd=code, env=variables, check=True, stdout=subprocess.PIPE
        )
        return [float(printed.stdout.split()[-1])]

    yield line(f"evaluate, cached ({RELEASE})", "s", seconds(root), seconds(released))
