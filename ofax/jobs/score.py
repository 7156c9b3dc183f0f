"""Saved predictions to scores: of one system, of two side by side, or of many over their seeds."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from ofax.common.signatures import shows_keywords
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.evaluation import compare as comparing
from ofax.evaluation import score as scoring
from ofax.evaluation.folder import SCORES, limit_of, read_scores
from ofax.evaluation.reading import prediction_files
from ofax.evaluation.reading.boxes import BoxFormats, without_broken_boxes
from ofax.evaluation.reading.programs import ONLY_RIGHT
from ofax.evaluation.reading.tables import UNNAMED_TASK
from ofax.evaluation.rows import Results
from ofax.evaluation.settings import Deciding
from ofax.evaluation.systems import summarise_systems
from ofax.jobs import Location, as_flags, job
from ofax.jobs.settings import Comparing, Rescoring
from ofax.jobs.splits import Selection
from ofax.keywords import ComparingKeywords, RescoringKeywords
from ofax.results import Comparison, Scores, Systems
from ofax.tasks import rules_of

Predictions = Location | Iterable[Any]
"""A file, an evaluation's or a tested run's folder, a DataFrame, a dataset or dictionaries."""


@job
@shows_keywords(Rescoring)
def score(predictions: Predictions, **keywords: Unpack[RescoringKeywords]) -> Scores:
    """Scores predictions without a model. Rows may be a bare `explanation` and `references`."""
    settings = Rescoring.parse(as_flags(keywords))
    (box_formats,) = _box_formats(settings, 1)
    results = _read(predictions, settings, box_formats)
    scores = scoring.score(results, settings, settings)
    if results.folders and settings.part(Deciding).model_dump(exclude_defaults=True):
        from ofax.jobs.reporting import add_decisions

        add_decisions(results, scores, settings.data)
    return scores


@job
@shows_keywords(Comparing)
def compare(
    first: Predictions, second: Predictions, **keywords: Unpack[ComparingKeywords]
) -> Comparison:
    """Scores two systems on the same rows, and gives the second's lead, with intervals.

    A side may be a list of paths, one for each seed. The intervals then include their spread.
    """
    sides = {"The first": _runs(first), "The second": _runs(second)}
    earlier = _protocols_used(sides)
    settings = _with_protocol(Comparing.parse(as_flags(keywords)), earlier)
    firsts, seconds = _side_by_side(sides, settings).values()
    result = comparing.compare(firsts, seconds, settings)
    if len(earlier) > 1:
        result["warnings"].append(
            f"The two were scored under different protocols ({' and '.join(earlier)}), so their "
            f"{SCORES} cannot be compared. Here both are scored anew under {result['protocol']}."
        )
    return result


@job
@shows_keywords(Comparing)
def table(
    systems: Mapping[str, Location | Sequence[Location]], **keywords: Unpack[ComparingKeywords]
) -> Systems:
    """Each named system's mean and standard deviation over its runs, for each task."""
    listed = {name: _runs(paths) for name, paths in systems.items()}
    settings = _with_protocol(Comparing.parse(as_flags(keywords)), _protocols_used(listed))
    return summarise_systems(_side_by_side(listed, settings), settings)


def _box_formats(settings: Comparing, systems: int) -> list[BoxFormats]:
    predicted = settings.predicted_box_format or (None,) * systems
    if len(predicted) != systems:
        raise OfaxError(
            f"Give --predicted-box-format once for each of the {systems} system(s), in their "
            "order. The tables that ofax writes have corners."
        )
    return [BoxFormats(settings.box_format, each) for each in predicted]


def _read(predictions: Predictions, settings: Comparing, box_formats: BoxFormats) -> Results:
    selection = Selection(settings.data, settings.task, settings.split)
    results = selection.results(predictions, settings.column, box_formats)
    is_part = limit_of(results.folders.values()) or ONLY_RIGHT in results.withheld.values()
    if results.absent and not is_part:
        row = results.rows[0]
        raise OfaxError(
            f"{row.origin.rpartition(',')[0]} answers {len(results.rows):,} rows of the "
            f"{row.split} split, and lacks {results.absent:,}. Answer them all, or give those an "
            "empty answer, which counts as wrong."
        )
    return replace(results, rows=without_broken_boxes(results.rows))


def _runs(system: Predictions) -> list[Predictions]:
    """A list of paths has one for each run. Any other list is one run's rows."""
    if isinstance(system, list | tuple) and 0 < len(_paths(system)) == len(system):
        return list(system)
    return [system]


def _paths(sources: Iterable[Any]) -> list[Path]:
    return [Path(source) for source in sources if isinstance(source, str | os.PathLike)]


def _files(runs: Iterable[Predictions]) -> list[Path]:
    return [file.resolve() for path in _paths(runs) for file in prediction_files(path)]


def _side_by_side(
    systems: Mapping[str, Sequence[Predictions]], settings: Comparing
) -> dict[str, list[Results]]:
    """Each system's runs. A table names no task, so it takes the user's task that others name."""
    for name, runs in systems.items():
        if len(set(_files(runs))) < len(_files(runs)):
            raise OfaxError(f"{name} lists the same predictions twice. List each run once.")
    formats = dict(zip(systems, _box_formats(settings, len(systems)), strict=True))
    read = {
        name: [_read(run, settings, formats[name]) for run in runs]
        for name, runs in systems.items()
    }
    tasks = {row.task for runs in read.values() for run in runs for row in run.rows}
    others = list(tasks - {UNNAMED_TASK})
    if len(others) != 1 or rules_of(others[0]).published:
        return read

    def named(run: Results) -> Results:
        rows = [replace(row, example=replace(row.example, task=others[0])) for row in run.rows]
        return replace(run, rows=rows)

    return {name: list(map(named, runs)) for name, runs in read.items()}


def _protocols_used(systems: Mapping[str, Sequence[Predictions]]) -> list[str]:
    """Those under which any of the predictions have been scored before."""
    beside = (file.with_name(SCORES) for runs in systems.values() for file in _files(runs))
    ours = (path for path in beside if path.is_file() and "protocol" in read_stored_object(path))
    return list(dict.fromkeys(read_scores(path)["protocol"] for path in ours))


def _with_protocol(settings: Comparing, earlier: Sequence[str]) -> Comparing:
    """A published protocol that all were scored under is kept."""
    if settings.protocol or len(earlier) != 1 or earlier[0] == "ofax":
        return settings
    return settings.model_copy(update={"protocol": earlier[0]})
