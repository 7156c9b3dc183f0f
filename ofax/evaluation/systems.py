"""A paper's table: any number of systems, each as its mean and spread over seeds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from statistics import fmean, stdev
from typing import Any

import numpy as np

from ofax.common.console import log
from ofax.common.csv_files import format_table
from ofax.errors import OfaxError
from ofax.evaluation.answers import describe_gap
from ofax.evaluation.bootstrap import estimate
from ofax.evaluation.formats import RENDERERS, Table, highest, number_form
from ofax.evaluation.measure import Scorer
from ofax.evaluation.own import Examples
from ofax.evaluation.predictions import decoding_of, pictures_in_train
from ofax.evaluation.protocols import METRICS, VIEWS, Scoring, describe_judge
from ofax.evaluation.results import Results
from ofax.evaluation.score import arrange, by_task, without
from ofax.evaluation.tables import describe_unavailable, shared_pictures


def summarise_systems(
    systems: Mapping[str, Sequence[Results]], scoring: Scoring, examples: Examples | None = None
) -> dict[str, Any]:
    """{system: {task: figures}}. Each figure is {"mean", "sd", "runs"}."""
    summary: dict[str, Any] = {}
    row_sets: dict[str, set[frozenset[str]]] = defaultdict(set)
    shared: dict[str, dict[str, int]] = defaultdict(dict)
    with closing(Scorer(scoring, examples)) as scorer:
        for name, runs in systems.items():
            scored: dict[str, list[dict[str, Any]]] = defaultdict(list)
            decodings: dict[str, set[str]] = defaultdict(set)
            for run in runs:
                for task, rows in by_task(run.rows).items():
                    values = scorer.measure(rows, run.folders.get(task)).values(
                        np.ones((1, len(rows)))
                    )
                    scored[task].append(
                        arrange(without(values, run.withheld), scorer.protocol, estimate)
                    )
                    shared[task] |= pictures_in_train(rows)
                    row_sets[task].add(frozenset(row.id for row in rows))
                    decodings[task].add(decoding_of(rows) or "")
            if mixed := [task for task, kinds in decodings.items() if len(kinds) > 1]:
                raise OfaxError(
                    f"The runs of {name} were decoded in different ways on {mixed[0]}, so they are "
                    "not repeats of one system. Give each way a name of its own."
                )
            summary[name] = {
                task: _over_runs(found)
                | {"protocol": scoring.protocol, "decoding": decodings[task].pop() or None}
                | ({"judge": scoring.judge} if scoring.judge else {})
                for task, found in scored.items()
            }
    for tasks in summary.values():
        for task, found in tasks.items():
            found["same_rows"] = len(row_sets[task]) == 1
            found |= shared[task]
    for task in (task for task, sets in row_sets.items() if len(sets) > 1):
        log.warning(f"The runs do not all hold the same rows of {task}. Evaluate one split whole.")
    for note in describe_unavailable(scorer.missing, scoring.protocol):
        log.warning(note)
    return summary


def _over_runs(runs: list[Any]) -> dict[str, Any]:
    """Of figures that are nested alike. The sd is the sample's, so one run has none."""
    if isinstance(runs[0], dict):
        shared = (name for name in runs[0] if all(name in run for run in runs))
        return {name: _over_runs([run[name] for run in runs]) for name in shared}
    values = [value for value in runs if value is not None]
    return {
        "mean": fmean(values) if values else None,
        "sd": stdev(values) if len(values) > 1 else None,
        "runs": len(values),
    }


def _cell(figure: Mapping[str, Any], runs: int, form: str = ".1f") -> str:
    if figure["mean"] is None:
        return "-"
    spread = "" if figure["sd"] is None else f" ± {figure['sd']:{form}}"
    fewer = f" ({figure['runs']} of {runs})" if figure["runs"] < runs else ""
    return f"{figure['mean']:{form}}{spread}{fewer}"


def _figures(found: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    yield "", "accuracy", found["accuracy"]
    for view in ("accuracies", "calibration", *VIEWS):
        yield from ((view, name, figure) for name, figure in found.get(view, {}).items())


def _task_table(task: str, systems: Mapping[str, Any], view: str) -> Table:
    first = next(iter(systems.values()))
    shared = [m for m in first[view] if all(m in found[view] for found in systems.values())]
    ran = [m for m in shared if any(found[view][m]["runs"] for found in systems.values())]
    rows = []
    caption = f"{task}, protocol {first['protocol']}, {view} explanations"
    caption += "" if first["same_rows"] else ". The runs do not all hold the same rows"
    caption += shared_pictures({task: first})
    caption += f". {describe_judge(first['judge']).rstrip('.')}" if "judge" in first else ""
    if not ran and any(f["runs"] for s in systems.values() for f in s["unfiltered"].values()):
        caption += ". No explanation passed the filter: see --view unfiltered"
    for name, found in systems.items():
        runs = max(figure["runs"] for *_, figure in _figures(found))
        cells = [_cell(found[view][metric], runs, number_form(metric)) for metric in ran]
        rows.append([name, str(runs), _cell(found["accuracy"], runs), *cells])
        caption += f". {name} was decoded with {found['decoding']}" if found["decoding"] else ""
        accuracies = (found["accuracies"][kind]["mean"] for kind in ("soft", "lenient"))
        caption += f". {name} scores {gap}" if (gap := describe_gap(*accuracies)) else ""
    columns = zip(
        *([f["accuracy"], *(f[view][m] for m in ran)] for f in systems.values()), strict=True
    )
    best = frozenset(
        (row, place)
        for place, column in enumerate(columns, 2)
        for row in highest([figure["mean"] for figure in column])
    )
    return Table(
        caption, ["system", "runs", "accuracy", *(METRICS.get(m, m) for m in ran)], rows, 1, best
    )


def render_systems(summary: Mapping[str, Any], form: str, view: str = "filtered") -> str:
    if form == "csv":
        rows = [
            [
                name,
                task,
                found["protocol"],
                found["decoding"] or "greedy",
                group,
                f"judge, model-judged by {found['judge']}" if metric == "judge" else metric,
                *f.values(),
            ]
            for name, tasks in summary.items()
            for task, found in tasks.items()
            for group, metric, f in _figures(found)
        ]
        rows += [
            [name, task, found["protocol"], "", "data", "pictures_in_train", count, None, None]
            for name, tasks in summary.items()
            for task, found in tasks.items()
            if (count := found.get("pictures_in_train"))
        ]
        about = ["system", "task", "protocol", "decoding", "view", "metric"]
        return format_table([*about, "mean", "sd", "runs"], rows)
    tables = [
        _task_table(task, {name: own[task] for name, own in summary.items() if task in own}, view)
        for task in dict.fromkeys(task for tasks in summary.values() for task in tasks)
    ]
    return RENDERERS[form](tables, ["Mean ± standard deviation over the runs."])
