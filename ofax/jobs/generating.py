"""Runs a model over whole splits, on any number of ranks, and then scores what it said.

Each chunk's predictions are saved as soon as they exist. So an interrupted evaluation goes on
where it stopped, and no scorer's failure can cost a prediction.
"""

import itertools
import math
import shutil
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import chunks, read_chunks, stream, training_texts, without_images
from ofax.common.console import log, progress
from ofax.common.files import exclusive, refuse_to_take_over, write_json
from ofax.errors import OfaxError
from ofax.evaluation.folder import (
    FORMAT_VERSION,
    PARTS,
    SCORES,
    SETTINGS,
    differences,
    made_with,
    split_of,
)
from ofax.evaluation.guessing import guessed
from ofax.evaluation.predictions import PREDICTIONS, read_predictions, write_predictions
from ofax.evaluation.reporting.report import REPORT
from ofax.evaluation.rows import Results, Row, make_row
from ofax.evaluation.score import score
from ofax.evaluation.settings import NO_DECISIONS, Deciding, Scoring
from ofax.jobs.reporting import write_results
from ofax.predict import Predictor
from ofax.records import Example, Prediction
from ofax.results import Scores
from sharding.record import id_hash
from trainer.distributed.ranks import Ranks


def generate(
    predictor: Predictor,
    datasets: Mapping[str, ShardDataset],
    out: Path,
    ranks: Ranks,
    predict: Callable[[Sequence[Example]], list[Prediction]] | None = None,
) -> None:
    """Writes `out/predictions.jsonl`, with every example once. Every rank calls it."""
    predict = predict or predictor.predict
    with ExitStack() as stack:

        def claim() -> dict[str, NDArray[np.bool_]]:
            stack.enter_context(exclusive(out / ".lock", f"Another evaluation is writing {out}."))
            _check_folder(out, predictor, datasets)
            saved = _saved_rows(out, datasets)
            return {task: np.array([row is None for row in saved[task]]) for task in datasets}

        lacking = ranks.on_first(claim)
        stack.enter_context(predictor.answerer.remembering(out / ".replies"))
        if done := sum(int((~mask).sum()) for mask in lacking.values()):
            log.info(f"{done:,} of {sum(map(len, datasets.values())):,} rows are done, in {out}.")
        todo = [
            (task, chunk)
            for task, dataset in datasets.items()
            for chunk in chunks(dataset, predictor.answerer.batch_size)
            if lacking[task][dataset.places_in(chunk)].any()
        ][ranks.rank :: ranks.count]
        for task, dataset in datasets.items():
            mine = [chunk for name, chunk in todo if name == task]
            wanted = [lacking[task][dataset.places_in(chunk)] for chunk in mine]
            count = int(sum(mask.sum() for mask in wanted))
            with progress(f"{task}: generating", count, unit=" examples", leave=False) as bar:
                for mask, read in zip(wanted, read_chunks(dataset, mine), strict=True):
                    examples = list(itertools.compress(read, mask))
                    said = zip(examples, predict(examples), strict=True)
                    rows = (make_row(*pair, predictor.describe_decoding()) for pair in said)
                    write_predictions(out / PARTS / f"{task}-{uuid.uuid4().hex}.jsonl", rows)
                    bar.update(len(examples))
        ranks.gather(None)
        ranks.on_first(lambda: _merge(out, datasets, predictor))


def settings_of(predictor: Predictor, datasets: Mapping[str, ShardDataset]) -> dict[str, Any]:
    """All that decides the predictions."""
    return {
        "model": predictor.answerer.digest,
        "precision": predictor.answerer.precision,
        "max_new_tokens": predictor.traits.max_new_tokens,
        "data": {task: dataset.split.fingerprint for task, dataset in datasets.items()},
        "decoding": predictor.decoding.model_dump(exclude_defaults=True, exclude={"min_confidence"})
        or None,
        "instruction": predictor.traits.instruction,
        "temperatures": dict(predictor.traits.temperatures) or None,
        "limit": next((dataset.limit for dataset in datasets.values() if dataset.limit), None),
    }


def _check_folder(out: Path, predictor: Predictor, datasets: Mapping[str, ShardDataset]) -> None:
    settings = settings_of(predictor, datasets)
    differing = differences(out, settings)
    if not differing:
        refuse_to_take_over(out, SETTINGS, [REPORT])
    if not (differing or predictor.answerer.is_identified) and split_of(out):
        _set_aside(out)
    raised = settings["max_new_tokens"] > made_with(out).get("max_new_tokens", math.inf)
    if differing == ["max_new_tokens"] and raised and predictor.decoding.beams == 1:
        _forget_cut_rows(out)
    elif differing:
        raise OfaxError(
            f"{out} holds predictions that differ from these in {' and '.join(differing)}. "
            "Choose another --out. If only the right answers have changed, `ofax score` with "
            "--data scores the old predictions by them."
        )
    if not (out / PREDICTIONS).exists():  # Whatever they were of, it was not these predictions.
        for name in (SCORES, REPORT):
            (out / name).unlink(missing_ok=True)
    if all(dataset.split_name == "val" for dataset in datasets.values()):
        settings["looks"] = predictor.traits.looks
    write_json(out / SETTINGS, {"format_version": FORMAT_VERSION, **settings})


def _set_aside(out: Path) -> None:
    """Another model may answer at the address by now. The scores go last, as they mark a folder
    whose predictions are not to be used.
    """
    places = (out / f"earlier-{number}" for number in itertools.count(1))
    earlier = next(place for place in places if not (place / SCORES).exists())
    earlier.mkdir(exist_ok=True)
    shutil.copy(out / SETTINGS, earlier)
    for name in (PREDICTIONS, REPORT, SCORES):
        if (out / name).exists():
            (out / name).replace(earlier / name)
    log.info(
        f"The model may have changed, so it is asked again. Its last results are in {earlier}."
    )


def _forget_cut_rows(out: Path) -> None:
    """A higher limit on tokens changes only the rows that the lower one cut off."""
    earlier = _saved_files(out)
    rows = [row for path in earlier for row in read_predictions(path) if not row.said.cut]
    if rows:
        write_predictions(out / PARTS / f"{uuid.uuid4().hex}.jsonl", rows)
    for path in earlier:
        path.unlink()


def _saved_files(out: Path) -> list[Path]:
    return [*out.glob(PREDICTIONS), *out.glob(f"{PARTS}/*.jsonl")]


def _saved_rows(out: Path, datasets: Mapping[str, ShardDataset]) -> dict[str, list[Row | None]]:
    """Each example's prediction, if it has one. They are found by id, since the same data may have
    been sharded in other chunks meanwhile.
    """
    paths = _saved_files(out)
    rows = {(row.task, id_hash(row.id)): row for path in paths for row in read_predictions(path)}
    return {
        task: [rows.get((task, key)) for key in dataset.id_hashes().tolist()]
        for task, dataset in datasets.items()
    }


def _merge(out: Path, datasets: Mapping[str, ShardDataset], predictor: Predictor) -> None:
    """The data's other columns may have been corrected since a row was answered."""
    rows = []
    for task, saved in _saved_rows(out, datasets).items():
        for row, example in zip(saved, without_images(datasets[task]), strict=False):
            if row is None:
                raise OfaxError(f"Not every rank's predictions reached {out}. All must share it.")
            rows.append(replace(row, example=make_row(example, row.said).example))
    rows = guessed(rows, lambda task: training_texts(datasets[task]))
    write_predictions(out / PREDICTIONS, rows)
    if refused := predictor.answerer.refused:
        write_json(out / SETTINGS, made_with(out) | {"refused": refused})
    shutil.rmtree(out / PARTS, ignore_errors=True)
    if predictor.told_to_rank and not any(row.said.probabilities for row in rows):
        log.warning("All these questions are open, so --rank-answers had nothing to rank.")
    predictor.warn_of_cuts([row.said for row in rows])


Folders = Mapping[Path, Mapping[str, ShardDataset]]
"""Folders of predictions, each with its tasks' data."""


def results_in(folders: Folders) -> Results:
    datasets = {task: own for each in folders.values() for task, own in each.items()}
    return Results(
        [row for folder in folders for row in read_predictions(folder / PREDICTIONS)],
        folders={task: folder for folder, each in folders.items() for task in each},
        examples=lambda rows: stream(datasets[rows[0].task]),
    )


def score_folders(
    folders: Folders, model: str, scoring: Scoring, deciding: Deciding = NO_DECISIONS
) -> Scores:
    """Scores them all, and writes scores.json and report.html beside each one's predictions."""
    results = results_in(folders)
    log.info(f"Scoring {len(results.rows):,} rows.")
    scores = score(results, scoring, deciding)
    for folder, datasets in folders.items():
        own: Scores = {**scores, "tasks": {task: scores["tasks"][task] for task in datasets}}
        if len(folders) > 1:
            own.pop("combined", None)
        own["data"] = {task: dataset.split.fingerprint for task, dataset in datasets.items()}
        own["split"] = next(iter(datasets.values())).split_name
        rows = [row for row in results.rows if row.task in datasets]
        write_results(folder, own, rows, model, datasets)
    return scores
