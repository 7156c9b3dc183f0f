"""How quick the report stays at the size of the full test sets, in Chromium."""

import argparse
import dataclasses
import itertools
import shutil
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import stream
from ofax.evaluation.reporting.report import write_report
from ofax.evaluation.rows import Results, make_row
from ofax.evaluation.score import score
from ofax.evaluation.settings import Scoring
from ofax.records import Prediction
from sharding.manifest import read_manifests
from sharding.storage import Storage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="Shards, whose test pictures and rows are repeated.")
    parser.add_argument("--pictures", type=int, default=10_500, help="Each gets four rows.")
    arguments = parser.parse_args()
    storage = Storage(arguments.data)
    splits = (stream(ShardDataset(storage, m, "test")) for m in read_manifests(storage).values())
    real = {example.image: example for example in itertools.chain(*splits)}.values()
    examples = []
    for number, example in zip(range(arguments.pictures), itertools.cycle(real)):
        image = example.image + b"%d" % number  # Bytes after a JPEG's end make it another picture.
        examples += [
            dataclasses.replace(example, id=f"{number}-{k}", pictures=(image,)) for k in range(4)
        ]
    rows = [
        make_row(e, Prediction("", next(iter(e.answers)), e.explanations[0], "")) for e in examples
    ]
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        path, began = Path(scratch, "report.html"), time.perf_counter()
        write_report(
            path,
            score(Results(rows), Scoring(protocol="paper", metrics=()), samples=0),
            rows,
            examples,
            "test",
        )
        seconds, megabytes = time.perf_counter() - began, path.stat().st_size >> 20
        print(f"{len(rows):,} rows: {megabytes} MB, written in {seconds:.0f} s")
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for name, action in (
            ("open", lambda: page.goto(path.as_uri())),
            ("filter", lambda: page.select_option("#task", rows[-1].task)),
            ("search", lambda: page.fill("#search", "wearing")),
        ):
            began = time.perf_counter()
            action()
            print(f"{name}: {page.inner_text('.count')} after {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
