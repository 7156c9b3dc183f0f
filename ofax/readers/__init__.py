"""Finds a task's files among the sources, and reads them. A malformed row is named."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.readers import actx, aokvqa, esnlive, own, tsv, vcr, vqax
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_TRAIN
from ofax.readers.layouts import SourceFile, preferred, recognise
from ofax.readers.rows import Dropped, Row, at_least_one

PUBLISHED = ("vqax", "esnlive", "vcr", "actx", "aokvqa", "aokvqa-direct")
"""The tasks with layouts of their own. Any other is read from a table."""

Reader = Callable[[SourceFile], Iterator[Row | Dropped]]


def _readers(task: str, files: Sequence[SourceFile], assets: Assets) -> dict[str, Reader]:
    """A task's layouts, from the one that keeps the most to the one that keeps the least."""
    tsvs: dict[str, Reader] = dict.fromkeys(
        (tsv.SINGLE, tsv.UNIFIED), partial(tsv.read, task, assets)
    )
    every: dict[str, dict[str, Reader]] = {
        "vqax": {
            "the original VQA-X": vqax.OriginalRelease(files).read,
            "e-ViL's VQA-X": vqax.read_evil,
            "NLX-GPT's VQA-X": vqax.read_nlxgpt,
            **tsvs,
        },
        "esnlive": {
            "e-ViL's e-SNLI-VE CSV": esnlive.read_csv,  # Early copies of the JSON have old labels.
            "e-ViL's e-SNLI-VE JSON": esnlive.read_json,
            "NLX-GPT's e-SNLI-VE": esnlive.read_nlxgpt,
            **tsvs,
        },
        "vcr": tsvs,
        "actx": {"the original ACT-X": actx.read_original, "NLX-GPT's ACT-X": actx.read_nlxgpt},
        "aokvqa": {"A-OKVQA": aokvqa.read_choices},
        "aokvqa-direct": {"A-OKVQA": aokvqa.read_direct},
    }
    return every[task]


def read_task(
    task: str,
    sources: Sequence[Any],
    assets: Assets,
    split: str | None = None,
    reader: RowReader | None = None,
) -> Iterator[Row | Dropped]:
    """`sources` are paths. For a task of the user's own, they may be tables in memory."""
    if task not in PUBLISHED:
        yield from own.read(task, sources, assets, split, reader or RowReader(TO_TRAIN))
        return
    is_described = reader and any(
        (reader.renames, reader.columns.ignored, reader.optional_pictures, reader.box_format)
    )
    if is_described or not all(isinstance(source, Path) for source in sources):
        raise OfaxError(
            f"{task} is read from its published files. For your own columns or rows, give the task "
            "another name."
        )
    files = [kept for file in recognise(sources, split) if (kept := tsv.narrow(file, task))]
    if task == "vcr" and any(file.layout in vcr.LAYOUTS for file in files):
        yield from vcr.read(files, assets)
        return
    readers = _readers(task, files, assets)
    chosen = preferred(files, list(readers))
    if not chosen:
        seen = "".join(f"\n  {file.path}: {file.layout}" for file in files)
        raise OfaxError(
            f"There are no {task} files in {', '.join(map(str, sources))}. Give --source the "
            f"folder that holds them; docs/data.md lists the layouts.{seen}"
        )
    for file in files:
        if file.layout in readers:
            outcome = (
                file.split
                if file in chosen
                else f"not used, as {file.split} is there in a fuller form"
            )
            log.info(f"{file.path}: {file.layout}, {outcome}")
    for file in chosen:
        yield from at_least_one(readers[file.layout](file), file.path)
