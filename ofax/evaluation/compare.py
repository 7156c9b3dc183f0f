"""Paired differences between two systems: the same rows, resampled in the same way."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from ofax.errors import OfaxError
from ofax.evaluation.answers import LENIENCY, describe_gap
from ofax.evaluation.bootstrap import SAMPLES, estimate, forget_samples, interval, resample
from ofax.evaluation.formats import RENDERERS, Table, highest, number_form, with_interval
from ofax.evaluation.measure import Key, Measured, Scorer
from ofax.evaluation.metrics import Array
from ofax.evaluation.own import Examples
from ofax.evaluation.predictions import Row, decoding_of, pictures_in_train
from ofax.evaluation.protocols import JUDGE, METRICS, VIEWS, Scoring, get_protocol
from ofax.evaluation.results import Results
from ofax.evaluation.score import FORMAT_VERSION, by_task, image_groups, method, without
from ofax.evaluation.tables import describe_method, describe_missing, shared_pictures

BOTH_RIGHT = "both_right"
_PERCENTAGES = {*METRICS, JUDGE} - {"cider", "bertscore"}


_ONE_SEED = (
    "For a side with one run, the intervals count the choice of rows, and not the spread between "
    "seeds, which can be larger. To count it, give each side several runs, as in A1,A2,A3 B1,B2,B3."
)


def compare(
    first: Sequence[Results],
    second: Sequence[Results],
    scoring: Scoring,
    samples: int = SAMPLES,
    examples: Examples | None = None,
) -> dict[str, Any]:
    """Each side is one system's runs. A difference is the second's mean less the first's."""
    runs = [*first, *second]
    by_key = [{(row.task, row.id): row for row in run.rows} for run in runs]
    shared = [row for row in runs[0].rows if all((row.task, row.id) in each for each in by_key)]
    if not shared:
        raise OfaxError(
            "The files have no row in common. Compare results on the same split. A table's rows "
            "are matched by their ids and --task, or through --data."
        )
    withheld = {view: reason for run in runs for view, reason in run.withheld.items()}
    tasks = {}
    with closing(Scorer(scoring, examples)) as scorer:
        for task, rows in by_task(shared).items():
            measured = [
                scorer.measure([each[task, row.id] for row in rows], run.folders.get(task))
                for run, each in zip(runs, by_key, strict=True)
            ]
            kept = np.all([each.kept for each in measured], axis=0)
            right = np.all([each.right for each in measured], axis=0)
            groups = image_groups(rows)
            drawn = [
                without(
                    _draw(m, replace(scorer.refilter(m, kept), right=right), groups, samples),
                    withheld,
                )
                for m in measured
            ]
            sides = [_over_seeds(drawn[: len(first)], 0), _over_seeds(drawn[len(first) :], 1)]
            tasks[task] = {
                "rows": int(measured[0].labelled.sum()),
                "rows_both_right": int(kept.sum()),
                **_pictures_in_train([each[task, row.id] for row in rows] for each in by_key),
                **_differences(sides, scoring),
            }
    decodings = [decoding_of(row for run in side for row in run.rows) for side in (first, second)]
    warnings = [
        warning for each in by_key[1:] for warning in _data_warnings(runs[0].rows, shared, each)
    ]
    if decodings[0] != decodings[1]:
        warnings.append(
            f"The two were decoded differently: the first with {decodings[0] or 'greedy decoding'}"
            f", the second with {decodings[1] or 'greedy decoding'}. The difference includes that."
        )
    if any(map(_gaps, tasks.values())):
        warnings.append(LENIENCY)
    return {
        "format_version": FORMAT_VERSION,
        "protocol": scoring.protocol,
        "method": method(scoring, samples),
        "decoding": dict(zip(("first", "second"), decodings, strict=True)),
        "seeds": {"first": len(first), "second": len(second)},
        "tasks": tasks,
        "missing": scorer.missing,
        "withheld": withheld,
        "warnings": list(dict.fromkeys(warnings)),
        "notes": [_ONE_SEED] if min(len(first), len(second)) == 1 else [],
    }


def _pictures_in_train(runs: Iterable[list[Row]]) -> dict[str, int]:
    """A table of another program's results does not know of them."""
    return next(filter(None, map(pictures_in_train, runs)), {})


def _over_seeds(runs: Sequence[dict[Key, Array]], side: int) -> dict[Key, Array]:
    """The runs' mean, on the rows and on each resampling of them.

    Each resampling also gets an error of that mean, from Student's t. Resampling the few seeds
    themselves would give far too narrow an interval.
    """
    means = {}
    for key in runs[0]:
        if all(key in run for run in runs):
            values = np.array([run[key] for run in runs])
            means[key] = values.mean(0)
            if len(runs) > 1:
                error = values[:, 0].std(ddof=1) / len(runs) ** 0.5
                draws = np.random.default_rng(side).standard_t(len(runs) - 1, values.shape[1] - 1)
                means[key][1:] += error * draws
                # The tails of t pass any bound.
                if key[0] == "accuracies" or key[1] in _PERCENTAGES:
                    means[key][1:] = means[key][1:].clip(0, 100)
    return means


def _differences(sides: list[dict[Key, Array]], scoring: Scoring) -> dict[str, Any]:
    names = [*METRICS, *scoring.own_names]
    return {
        "accuracy": _difference(sides, ("accuracies", get_protocol(scoring.protocol).accuracy)),
        "soft_accuracy": _difference(sides, ("accuracies", "soft")),
        "lenient_accuracy": _difference(sides, ("accuracies", "lenient")),
        **{
            view: {name: _difference(sides, (view, name)) for name in names}
            for view in (*VIEWS, BOTH_RIGHT)
        },
    }


def _draw(own: Measured, both: Measured, groups: list[str], samples: int) -> dict[Key, Array]:
    def values(weights: Array) -> dict[Key, Array]:
        narrowed = {
            (BOTH_RIGHT, name): 100 * s(weights * both.kept) for name, s in both.filtered.items()
        }
        narrowed |= {(BOTH_RIGHT, name): s(weights * both.right) for name, s in both.own.items()}
        return own.values(weights) | narrowed

    drawn = resample(values, groups, samples)
    own.forget_thin_samples(drawn, groups)
    for names, rows in ((both.filtered, both.kept), (both.own, both.right)):
        forget_samples(
            (drawn[BOTH_RIGHT, name] for name in names), itertools.compress(groups, rows)
        )
    return drawn


def _gaps(found: Mapping[str, Any]) -> str:
    strict, lenient = found["soft_accuracy"], found["lenient_accuracy"]
    gaps = {side: describe_gap(strict[side], lenient[side]) for side in ("first", "second")}
    return "; ".join(f"the {side} scores {gap}" for side, gap in gaps.items() if gap)


def _difference(drawn: list[dict[Key, Array]], key: Key) -> dict[str, Any]:
    first, second = (values.get(key) for values in drawn)
    change = None if first is None or second is None else second - first
    figures = {"first": first, "second": second, "difference": change}
    return {
        **{name: estimate(values) for name, values in figures.items()},
        "interval": interval(change),
    }


def _data_warnings(
    first: list[Row], shared: list[Row], second: Mapping[tuple[str, str], Row]
) -> list[str]:
    def differs(row: Row) -> bool:
        other = second[row.task, row.id]
        # A table knows a picture by its file's name, and an evaluation by its hash.
        comparable = (row.image == row.file) == (other.image == other.file)
        pictures = {row.image, other.image} - {None} if comparable else set()
        same_truth = (row.gold_answers, row.references) == (other.gold_answers, other.references)
        return not same_truth or len(pictures) > 1

    warnings = []
    if len(shared) < max(len(first), len(second)):
        warnings.append(
            f"The files hold different data: {len(first):,} and {len(second):,} rows. Only the "
            f"{len(shared):,} in both are compared."
        )
    if changed := [row.id for row in shared if differs(row)]:
        warnings.append(
            f"The files hold different data: {len(changed):,} rows, such as {changed[0]}, differ "
            "in their right answers, references or picture. Each file is scored against its own."
        )
    return warnings


def _row(metric: str, view: str, entry: Mapping[str, Any], form: str = ".1f") -> list[str]:
    sides = (with_interval(entry[side], None, "", form) for side in ("first", "second"))
    return [metric, view, *sides, with_interval(entry["difference"], entry["interval"], "+", form)]


def render_comparison(result: Mapping[str, Any], form: str = "text") -> str:
    tables = []
    for task, found in result["tasks"].items():
        gaps = _gaps(found)
        rows = [_row("accuracy", "", found["accuracy"])]
        if gaps:
            rows.append(_row("accuracy", "lenient", found["lenient_accuracy"]))
        for view in ("filtered", "unfiltered", BOTH_RIGHT):
            for name, entry in found[view].items():
                label = METRICS.get(name, name)
                rows.append(_row(label, view.replace("_", " "), entry, number_form(name)))
        rows = [row for row in rows if row[2:4] != ["-", "-"]]
        best = frozenset(
            (place, 2 + side)
            for place, row in enumerate(rows)
            for side in highest([None if cell == "-" else float(cell) for cell in row[2:4]])
        )
        counts = f"{found['rows']} rows, {found['rows_both_right']} right in both"
        caption = f"{task}, protocol {result['protocol']}: {counts}"
        if max(result["seeds"].values()) > 1:
            caption += ". Means over {first} and {second} seed(s)".format(**result["seeds"])
        for side, decoding in result["decoding"].items():
            caption += f". The {side} was decoded with {decoding}" if decoding else ""
        caption += shared_pictures({task: found})
        caption += f". Strict and lenient accuracy disagree: {gaps}" if gaps else ""
        tables.append(
            Table(caption, ["metric", "view", "first", "second", "difference [95%]"], rows, 2, best)
        )
    return RENDERERS[form](
        tables,
        [describe_method(result), *describe_missing(result), *result["warnings"], *result["notes"]],
    )
