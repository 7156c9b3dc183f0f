"""Saved predictions to scores: of one system, of two side by side, or of many over their seeds."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.evaluation import compare as comparing
from ofax.evaluation import score as scoring
from ofax.evaluation.folder import limit_of
from ofax.evaluation.protocols import Metrics, Scoring
from ofax.evaluation.results import Results, prediction_files
from ofax.evaluation.systems import summarise_systems
from ofax.evaluation.tabled import UNNAMED_TASK
from ofax.jobs import Location, job
from ofax.jobs.splits import Selection
from ofax.readers.fields.columns import Renames
from ofax.results import Comparison, Scores
from ofax.tasks import TASKS

Predictions = Location | Iterable[Any]
"""A file, an evaluation's or a tested run's folder, a DataFrame, a dataset or dictionaries."""


@job
def score(
    predictions: Predictions,
    *,
    protocol: str | None = None,
    metrics: Metrics | None = None,
    bertscore_model: str | None = None,
    judge: Location | None = None,
    data: Location | None = None,
    task: str | None = None,
    split: str | None = None,
    column: Renames | None = None,
    by: str | Sequence[str] | None = None,
    target_accuracy: float | None = None,
    min_confidence: float | None = None,
) -> Scores:
    """Scores predictions without a model. Rows may be a bare `explanation` and `references`."""
    how = Scoring.of(protocol, metrics, bertscore_model, judge)
    how = how.deciding(by, target_accuracy, min_confidence)
    selection = Selection(data, task, split, column)
    results = selection.results(predictions)
    scores = scoring.score(
        results.rows, how, results.withheld, examples=selection.examples_of, folders=results.folders
    )
    if limit := limit_of(results.folders.values()):
        scores["limit"] = limit
    if data:
        scores["rows_absent"] = len(results.absent)
    return cast(Scores, scores)


@job
def compare(
    first: Predictions,
    second: Predictions,
    *,
    protocol: str | None = None,
    metrics: Metrics | None = None,
    bertscore_model: str | None = None,
    judge: Location | None = None,
    data: Location | None = None,
    task: str | None = None,
    split: str | None = None,
    column: Renames | None = None,
) -> Comparison:
    """Scores two systems on the same rows, and gives the second's lead, with intervals.

    A side may be a list of paths, one for each seed. The intervals then include their spread.
    """
    sides = [_seeds(first), _seeds(second)]
    earlier = _protocols_used([*sides[0], *sides[1]])
    how = Scoring.of(protocol or _only(earlier), metrics, bertscore_model, judge)
    selection = Selection(data, task, split, column)
    firsts, seconds = _side_by_side(sides, selection)
    result = comparing.compare(firsts, seconds, how, examples=selection.examples_of)
    if len(earlier) > 1:
        result["warnings"].append(
            f"The two were scored under different protocols ({' and '.join(earlier)}), so their "
            f"{scoring.SCORES} cannot be compared. Here both are scored anew under {how.protocol}."
        )
    return cast(Comparison, result)


@job
def table(
    systems: Mapping[str, Location | Sequence[Location]],
    *,
    protocol: str | None = None,
    metrics: Metrics | None = None,
    bertscore_model: str | None = None,
    judge: Location | None = None,
    data: Location | None = None,
    task: str | None = None,
    split: str | None = None,
    column: Renames | None = None,
) -> dict[str, Any]:
    """Each named system's mean and standard deviation over its runs, for each task."""
    listed = {
        name: [paths] if isinstance(paths, str | os.PathLike) else paths
        for name, paths in systems.items()
    }
    for name, paths in listed.items():
        _refuse_repeats(name, paths)
    earlier = _protocols_used([path for paths in listed.values() for path in paths])
    how = Scoring.of(protocol or _only(earlier), metrics, bertscore_model, judge)
    selection = Selection(data, task, split, column)
    runs = dict(zip(listed, _side_by_side(listed.values(), selection), strict=True))
    return summarise_systems(runs, how, selection.examples_of)


def _only(names: Collection[str]) -> str | None:
    return next(iter(names)) if len(names) == 1 else None


def _side_by_side(
    systems: Iterable[Iterable[Predictions]], selection: Selection
) -> list[list[Results]]:
    """Each system's runs. A table names no task, so it takes the user's task that others name."""
    read = [list(map(selection.results, runs)) for runs in systems]
    tasks = {row.task for runs in read for run in runs for row in run.rows}
    task = _only(tasks - {UNNAMED_TASK})
    if task is None or task in TASKS or UNNAMED_TASK not in tasks:
        return read

    def named(run: Results) -> Results:
        return replace(run, rows=[replace(row, task=task) for row in run.rows])

    return [list(map(named, runs)) for runs in read]


def _seeds(side: Predictions) -> list[Predictions]:
    is_list = isinstance(side, list | tuple) and bool(side)
    paths = list(side) if is_list else []  # type: ignore[arg-type]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        return [side]
    _refuse_repeats("A side", paths)
    return paths


def _refuse_repeats(name: str, paths: Iterable[Location]) -> None:
    files = [file.resolve() for path in paths for file in prediction_files(Path(path))]
    if len(set(files)) < len(files):
        raise OfaxError(f"{name} lists the same predictions twice. List each run once.")


def _protocols_used(sources: Iterable[Predictions]) -> list[str]:
    """Those under which any of the predictions have been scored before."""
    paths = (Path(source) for source in sources if isinstance(source, str | os.PathLike))
    beside = (file.with_name(scoring.SCORES) for path in paths for file in prediction_files(path))
    ours = (path for path in beside if path.is_file() and "protocol" in read_stored_object(path))
    return list(dict.fromkeys(scoring.read_scores(path)["protocol"] for path in ours))
