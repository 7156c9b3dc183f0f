"""Runs a model over whole splits, on any number of ranks, and then scores what it said.

Each chunk's predictions are saved as soon as they exist. So an interrupted evaluation goes on
where it stopped, and no scorer's failure can cost a prediction.
"""

import itertools
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import chunks, read_chunks, stream
from ofax.console import log, progress
from ofax.errors import OfaxError
from ofax.evaluation.predictions import PREDICTIONS, make_row, read_predictions, write_predictions
from ofax.evaluation.protocols import METRICS
from ofax.evaluation.report import REPORT, write_report
from ofax.evaluation.score import SCORES, score
from ofax.files import exclusive, write_json
from ofax.models.store import model_digest
from ofax.predict import Predictor
from ofax.text import read_json_object
from trainer.ranks import Ranks
from trainer.run_folder import STEPS, VALIDATIONS, RunFolder

_SETTINGS, _PARTS = "evaluation.json", ".parts"


def generate(
    predictor: Predictor,
    datasets: Mapping[str, ShardDataset],
    out: Path,
    ranks: Ranks,
    batch_size: int | None = None,
) -> None:
    """Writes `out/predictions.jsonl`, with every example once. Every rank calls it."""
    parts = {
        out / _PARTS / f"{task}-{chunk.start}.jsonl": (task, chunk)
        for task, dataset in datasets.items()
        for chunk in chunks(dataset)
    }
    with ExitStack() as stack:

        def claim() -> list[Path] | None:
            stack.enter_context(exclusive(out / ".lock", f"Another evaluation is writing {out}."))
            _check_folder(out, predictor, datasets)
            return None if (out / PREDICTIONS).exists() else [p for p in parts if not p.exists()]

        todo = ranks.on_first(claim)
        if todo is None:
            log.info(f"{out / PREDICTIONS} is already complete.")
            return
        if len(todo) < len(parts):
            log.info(f"Resuming: {len(parts) - len(todo)} of {len(parts)} chunks are done.")
        for task, dataset in datasets.items():
            mine = [path for path in todo[ranks.rank :: ranks.count] if parts[path][0] == task]
            wanted = [parts[path][1] for path in mine]
            total = sum(int(dataset.records["examples"][c.start : c.stop].sum()) for c in wanted)
            with progress(f"{task}: generating", total, unit=" examples", leave=False) as bar:
                for path, examples in zip(mine, read_chunks(dataset, wanted), strict=True):
                    predictions = predictor.predict(examples, batch_size)
                    write_predictions(path, map(make_row, examples, predictions))
                    bar.update(len(examples))
        ranks.gather(None)
        ranks.on_first(lambda: _merge(list(parts), out))


def _check_folder(out: Path, predictor: Predictor, datasets: Mapping[str, ShardDataset]) -> None:
    settings = {
        "format_version": 1,
        "model": model_digest(predictor.model),
        "precision": predictor.precision,
        "data": {task: dataset.split.fingerprint for task, dataset in datasets.items()},
    }
    if (out / PREDICTIONS).exists() or (out / _PARTS).exists():
        before = read_json_object(out / _SETTINGS) if (out / _SETTINGS).exists() else {}
        if differing := [
            name for name in ("model", "precision", "data") if before.get(name) != settings[name]
        ]:
            raise OfaxError(
                f"{out} holds predictions that differ from these in {' and '.join(differing)}. "
                "Choose another --out, or delete that folder."
            )
    write_json(out / _SETTINGS, settings)


def _merge(parts: list[Path], out: Path) -> None:
    write_predictions(out / PREDICTIONS, (row for part in parts for row in read_predictions(part)))
    shutil.rmtree(out / _PARTS)


def score_folders(
    folders: Mapping[Path, Mapping[str, ShardDataset]],
    protocol: str = "ofax",
    metrics: Collection[str] = METRICS,
    run: Path | None = None,
) -> dict[str, Any]:
    """Writes scores.json and report.html beside each folder's predictions, and scores them all."""
    rows = {folder: read_predictions(folder / PREDICTIONS) for folder in folders}
    scores = score([row for own in rows.values() for row in own], protocol, metrics)
    training = (RunFolder(run).rows(STEPS), RunFolder(run).rows(VALIDATIONS)) if run else None
    for folder, datasets in folders.items():
        own = {**scores, "tasks": {task: scores["tasks"][task] for task in datasets}}
        if len(folders) > 1:
            own.pop("combined", None)
        own["data"] = {task: dataset.split.fingerprint for task, dataset in datasets.items()}
        examples = itertools.chain.from_iterable(map(stream, datasets.values()))
        split = next(iter(datasets.values())).split_name
        write_json(folder / SCORES, {**own, "split": split})
        write_report(folder / REPORT, own, rows[folder], examples, split, training)
    return scores
