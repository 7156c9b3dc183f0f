"""How sharding and the loader's start grow with the data, on made-up e-SNLI-VE rows."""

import argparse
import base64
import io
import itertools
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import psutil
from PIL import Image

from datasets_wds.loader import StepLoader
from datasets_wds.workers import prepared_steps
from ofax.common.console import table
from ofax.models.loading import load_model
from trainer.data import open_data
from trainer.settings.config import resolve

ROWS_PER_IMAGE = 15


def make_source(folder: Path, rows: int) -> None:
    (folder / "images").mkdir(parents=True)
    picture = io.BytesIO()
    Image.new("RGB", (16, 16)).save(picture, "JPEG")
    with (folder / "esnlive_train.csv").open("w") as file:
        file.write("pairID,Flickr30kID,hypothesis,gold_label,explanation\n")
        for row in range(rows):
            name = f"{row // ROWS_PER_IMAGE}.jpg"
            # Bytes after a JPEG's end make it distinct, and harm nothing.
            if row % ROWS_PER_IMAGE == 0:
                (folder / "images" / name).write_bytes(picture.getvalue() + name.encode())
            file.write(
                f"{name}#{row},{name},Person {row} is outdoors.,neutral,It may be indoors.\n"
            )


def make_tsv(path: Path, megabytes: int) -> None:
    """The authors' layout, with a picture of 100 kB repeated on each of its rows."""
    picture = io.BytesIO()
    Image.effect_noise((430, 430), 64).save(picture, "JPEG")
    with path.open("w") as file:
        for row in itertools.takewhile(lambda _: file.tell() < megabytes << 20, itertools.count()):
            cell = base64.b64encode(picture.getvalue() + b"%d" % (row // 3)).decode()
            file.write(f"a.jpg#{row}\t_\t{cell}\tIt is outdoors.\tit may not be\tneutral\n")


def shard(source: Path, out: Path) -> tuple[float, float]:
    """The seconds and peak MiB of the real command."""
    command = [str(Path(sys.executable).with_name("ofax")), "shard", "--task", "esnlive"]
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(
        [*command, "--source", source, "--out", out], stdout=sys.stderr
    ) as process:
        while process.poll() is None:
            peak = max(peak, psutil.Process(process.pid).memory_info().rss)
            time.sleep(0.05)
    if process.returncode:
        sys.exit("Sharding failed.")
    return time.perf_counter() - began, peak / 2**20


def first_batch(shards: Path, step: int) -> tuple[float, float]:
    """Seconds from opening the shards to a step of 128, and the bytes held per example."""
    config = resolve({"task": "esnlive", "data": str(shards), "model": "nano"})
    processor, began = load_model(config).processor, time.perf_counter()
    tracemalloc.start()
    data = open_data(config)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    loader = StepLoader(data.train, data.sampler, processor, range(step, step + 1), 128, 4)
    with prepared_steps(loader, workers=1) as steps:
        next(steps)
        return time.perf_counter() - began, held / len(data.train["esnlive"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=644_000, help="And then ten times as many.")
    parser.add_argument("--tsv-mb", type=int, default=2048, help="The size of a TSV to convert.")
    arguments, measured = parser.parse_args(), []
    rows = arguments.rows
    with tempfile.TemporaryDirectory() as scratch:
        make_tsv(Path(scratch, "train.tsv"), arguments.tsv_mb)
        seconds, peak = shard(Path(scratch, "train.tsv"), Path(scratch, "shards"))
        print(f"A TSV of {arguments.tsv_mb:,} MiB: {seconds:.0f} s, {peak:.0f} MiB.", flush=True)
    for count in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as scratch:
            source, out = Path(scratch, "source"), Path(scratch, "shards")
            make_source(source, count)
            measured.append(
                [count, *shard(source, out), first_batch(out, 1)[0], *first_batch(out, 29_001)]
            )
    measured.append([large / small for small, large in zip(*measured, strict=True)])
    header = ["rows", "shard s", "shard MiB", "step 1 s", "step 29,001 s", "index bytes/example"]
    print(table(header, [[f"{value:,.2f}" for value in row] for row in measured], 0))


if __name__ == "__main__":
    main()
