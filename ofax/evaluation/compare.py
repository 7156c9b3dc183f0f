"""Paired differences between two systems: the same rows, resampled in the same way."""

import itertools
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from ofax.errors import OfaxError
from ofax.evaluation.answers import LENIENCY, describe_gap
from ofax.evaluation.bootstrap import SAMPLES, estimate, forget_samples, interval, resample
from ofax.evaluation.measure import Key, Measured, Scorer
from ofax.evaluation.metrics import Array
from ofax.evaluation.own import Examples
from ofax.evaluation.predictions import Row, decoding_of
from ofax.evaluation.protocols import METRICS, VIEWS, Scoring, get_protocol
from ofax.evaluation.results import Results
from ofax.evaluation.score import FORMAT_VERSION, by_task, image_groups, method, without
from ofax.evaluation.tables import (
    RENDERERS,
    Table,
    describe_method,
    describe_missing,
    number_form,
    with_interval,
)

BOTH_RIGHT = "both_right"


def compare(
    first: Results,
    second: Results,
    scoring: Scoring,
    samples: int = SAMPLES,
    examples: Examples | None = None,
) -> dict[str, Any]:
    """Each difference is the second system's figure minus the first's."""
    protocol, theirs = get_protocol(scoring.protocol), {(r.task, r.id): r for r in second.rows}
    shared = [row for row in first.rows if (row.task, row.id) in theirs]
    if not shared:
        raise OfaxError("The two files have no row in common. Compare results on the same split.")
    withheld, tasks = {**first.withheld, **second.withheld}, {}
    names = [*METRICS, *scoring.own_names]
    with closing(Scorer(scoring, examples)) as scorer:
        for task, rows in by_task(shared).items():
            sides = rows, [theirs[task, row.id] for row in rows]
            measured = [scorer.measure(side) for side in sides]
            both = measured[0].kept & measured[1].kept
            right = measured[0].right & measured[1].right
            groups = image_groups(rows)
            drawn = [
                without(
                    _draw(m, replace(scorer.refilter(m, both), right=right), groups, samples),
                    withheld,
                )
                for m in measured
            ]
            tasks[task] = {
                "rows": int(measured[0].labelled.sum()),
                "rows_both_right": int(both.sum()),
                "accuracy": _difference(drawn, ("accuracies", protocol.accuracy)),
                "soft_accuracy": _difference(drawn, ("accuracies", "soft")),
                "lenient_accuracy": _difference(drawn, ("accuracies", "lenient")),
                **{
                    view: {name: _difference(drawn, (view, name)) for name in names}
                    for view in (*VIEWS, BOTH_RIGHT)
                },
            }
    decodings = [decoding_of(side.rows) for side in (first, second)]
    differing = (
        f"The two were decoded differently: the first with {decodings[0] or 'greedy decoding'}, "
        f"the second with {decodings[1] or 'greedy decoding'}. The difference includes that."
    )
    return {
        "format_version": FORMAT_VERSION,
        "protocol": protocol.name,
        "method": method(scoring, samples),
        "decoding": dict(zip(("first", "second"), decodings, strict=True)),
        "tasks": tasks,
        "missing": scorer.missing,
        "withheld": withheld,
        "warnings": _data_warnings(first.rows, shared, theirs)
        + [differing] * (decodings[0] != decodings[1])
        + [LENIENCY] * any(map(_gaps, tasks.values())),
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
        pictures = {row.image, other.image} - {None}
        return (row.gold_answers, row.references) != (other.gold_answers, other.references) or len(
            pictures
        ) > 1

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
        counts = f"{found['rows']} rows, {found['rows_both_right']} right in both"
        caption = f"{task}, protocol {result['protocol']}: {counts}"
        for side, decoding in result["decoding"].items():
            caption += f". The {side} was decoded with {decoding}" if decoding else ""
        caption += f". Strict and lenient accuracy disagree: {gaps}" if gaps else ""
        tables.append(
            Table(caption, ["metric", "view", "first", "second", "difference [95%]"], rows, 2)
        )
    return RENDERERS[form](
        tables, [describe_method(result), *describe_missing(result), *result["warnings"]]
    )
