"""Scores as flat records, and those as CSV: one line for each figure, at full precision."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from ofax.common.csv_files import format_table
from ofax.evaluation.metrics.judge import JUDGE
from ofax.evaluation.reporting.notes import flattering_counts
from ofax.results import VIEWS, Estimates, Figures, Interval, Scores, TaskScores

T = TypeVar("T")


class Figure(NamedTuple):
    task: str
    view: str
    metric: str
    value: object
    """None if it did not run."""
    interval: Interval = None


def by_view(figures: Figures[T]) -> dict[str, dict[str, T]]:
    views: dict[str, dict[str, T]] = {view: figures[view] for view in VIEWS}
    return {
        "accuracies": figures["accuracies"],
        **views,
        "calibration": figures.get("calibration", {}),
    }


def with_mean(scores: Scores) -> Mapping[str, Estimates]:
    return {**scores["tasks"], **({"mean": scores["combined"]} if "combined" in scores else {})}


def figures_of(scores: Scores) -> Iterator[Figure]:
    for task, estimates in with_mean(scores).items():
        intervals = by_view(estimates["intervals"])
        for view, values in by_view(estimates).items():
            yield from (Figure(task, view, m, v, intervals[view][m]) for m, v in values.items())
    for task, result in scores["tasks"].items():
        yield from _decisions(task, result)


def _decisions(task: str, result: TaskScores) -> Iterator[Figure]:
    if guess := result.get("guess"):
        leads = {f"guess={each['question']}": each for each in guess.get("questions", ())}
        for view, lead in {"guess": guess, **leads}.items():
            yield Figure(task, view, "accuracy", lead["accuracy"])
            yield Figure(task, view, "lead", lead["lead"], lead["interval"])
    if boxes := result.get("boxes"):
        asked = {f"boxes={each['question']}": each for each in boxes.get("questions", ())}
        for view, own_boxes in {"boxes": boxes, **asked}.items():
            for name in ("pointing", "boxes_found"):
                each = own_boxes[name]
                yield Figure(task, view, name, each["value"], each["interval"])
                yield Figure(task, view, f"{name}_floor", each["floor"])
    yield from (Figure(task, "data", *count) for count in flattering_counts(result).items())
    for answer, label in result.get("labels", {}).items():
        yield from (Figure(task, f"answer={answer}", *item) for item in label.items())
    for column, slices in result.get("by", {}).items():
        for value, found in slices.items():
            view = f"by {column}={value}"
            yield Figure(task, view, "rows", found["rows"])
            yield Figure(task, view, "accuracy", found["accuracy"], found["interval"])
    for view, own in {"threshold": result.get("threshold"), "review": result.get("review")}.items():
        items = own.items() if own else ()
        yield from (Figure(task, view, *item) for item in items if item[0] != "reason")


def as_csv(scores: Scores) -> str:
    judge = scores["method"].get("judge")
    header = ["protocol", "task", "view", "metric", "value", "low", "high"]
    header += ["decoding"] if scores["decoding"] else []
    header += ["model_judged_by"] if judge else []
    lines = []
    for figure in figures_of(scores):
        low, high = figure.interval or (None, None)
        cells = figure._asdict() | {"protocol": scores["protocol"], "low": low, "high": high}
        cells["decoding"] = scores["decoding"]
        cells["model_judged_by"] = judge if figure.metric == JUDGE else None
        lines.append([cells[name] for name in header])
    return format_table(header, lines)
