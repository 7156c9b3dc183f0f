"""Writes an evaluation's scores.json and report.html, and adds to them what `score` finds later."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import stream
from ofax.common.console import log
from ofax.common.files import exclusive, run_of, write_json
from ofax.common.privacy import lasting_location, without_secrets
from ofax.errors import OfaxError
from ofax.evaluation.folder import SCORES, SETTINGS, made_with, read_scores, split_of
from ofax.evaluation.reporting.report import REPORT, write_report
from ofax.evaluation.rows import Results, Row
from ofax.jobs.splits import Selection
from ofax.results import Scores, TaskScores
from trainer.run.folder import STEPS, VALIDATIONS, RunFolder

_DECISIONS = ("by", "threshold", "review")


def write_results(
    folder: Path,
    scores: Scores,
    rows: Sequence[Row],
    model: str,
    datasets: Mapping[str, ShardDataset],
    about: Mapping[str, str] | None = None,
) -> None:
    """A report is passed around, so it names the model and the data as the user first did."""
    about = about or describe_source(model, made_with(folder)["model"], datasets)
    run = run_of(model)
    training = (RunFolder(run).rows(STEPS), RunFolder(run).rows(VALIDATIONS)) if run else None
    data = next(iter(datasets.values())).storage.root
    source = {"model": lasting_location(model), "data": lasting_location(data), "about": about}
    write_json(folder / SETTINGS, made_with(folder) | {"source": source})
    write_json(folder / SCORES, scores)
    examples = itertools.chain.from_iterable(map(stream, datasets.values()))
    write_report(folder / REPORT, scores, rows, examples, scores["split"], training, about)


def add_decisions(results: Results, scores: Scores, data: str | None) -> None:
    """To the evaluations that the results came from. Their other figures stay."""
    for folder in filter(split_of, dict.fromkeys(results.folders.values())):
        try:
            with exclusive(folder / ".lock", "An evaluation is writing there."):
                _add_to(folder, results, scores, data)
            log.info(f"{folder / REPORT} now has these too.")
        except (OfaxError, OSError) as error:
            log.warning(f"{folder / REPORT} stays as it was. {error}")


def _add_to(folder: Path, results: Results, scores: Scores, data: str | None) -> None:
    stored = read_scores(folder / SCORES)
    if stored["protocol"] != scores["protocol"] or stored["tasks"].keys() - scores["tasks"]:
        raise OfaxError("It has another protocol, or more tasks.")
    source = made_with(folder).get("source", {})
    if not (data := data or source.get("data")):
        raise OfaxError("Give --data, which has its pictures.")
    opened = Selection(data, ",".join(stored["tasks"]), stored["split"]).open()
    datasets = {task: dataset for (task, _), dataset in opened.items()}
    if {task: each.split.fingerprint for task, each in datasets.items()} != stored["data"]:
        raise OfaxError("The data has changed since. Evaluate again, into another --out.")
    for task, dataset in datasets.items():
        dataset.keep_first(stored.get("limit") or len(dataset))
        stored["tasks"][task] = _with_decisions(stored["tasks"][task], scores["tasks"][task])
    rows = [row for row in results.rows if row.task in datasets]
    model = source.get("model", "Not recorded")
    write_results(folder, stored, rows, model, datasets, source.get("about"))


def _with_decisions(stored: TaskScores, new: TaskScores) -> TaskScores:
    kept = dict(stored) | {name: found for name, found in new.items() if name in _DECISIONS}
    if "by" in new:
        kept["by"] = stored.get("by", {}) | new["by"]
    return cast(TaskScores, kept)


def describe_source(
    model: str, digest: str | None, datasets: Mapping[str, ShardDataset]
) -> dict[str, str]:
    """Which model, on which data, for the head of a page."""
    first = next(iter(datasets.values()))
    splits = ", ".join(f"{task} {d.split.fingerprint:.12}" for task, d in datasets.items())
    return {
        "Model": f"{without_secrets(model)} (weights {digest!s:.12})",
        "Data": f"{without_secrets(first.storage.root)}, {first.split_name} split ({splits})",
    }
