"""The tables that say where a model fails, and when a person should take over."""

from collections.abc import Iterator, Mapping
from typing import Any

from ofax.common.console import figure
from ofax.evaluation.formats import Table, number_form, with_interval
from ofax.evaluation.protocols import METRICS

Tasks = Mapping[str, Mapping[str, Any]]


def decision_tables(tasks: Tasks) -> list[Table]:
    return [*_label_tables(tasks), *_slice_tables(tasks), *_threshold_tables(tasks)]


def decision_notes(tasks: Tasks) -> list[str]:
    notes = []
    for task, result in tasks.items():
        threshold = result.get("threshold", {})
        if "reason" in threshold:
            notes.append(f"{task} has no threshold. {threshold['reason']}")
        elif threshold:
            notes.append(
                f"{task}: with --min-confidence {threshold['confidence']}, new rows like these "
                f"reach {threshold['target']:g}% in nine cases of ten."
            )
    return notes


def _label_tables(tasks: Tasks) -> Iterator[Table]:
    for task, result in tasks.items():
        if "labels" not in result:
            continue
        rows = [
            [
                answer,
                str(found["rows"]),
                *(figure(found[name]) for name in ("precision", "recall", "f1")),
                *map(str, result["confusion"][answer].values()),
            ]
            for answer, found in result["labels"].items()
        ]
        said = (f"said {answer}" for answer in next(iter(result["confusion"].values())))
        header = ["right answer", "rows", "precision", "recall", "F1", *said]
        yield Table(f"Each answer of {task}, and what it was taken for", header, rows, 1)


def _slice_tables(tasks: Tasks) -> Iterator[Table]:
    for task, result in tasks.items():
        for column, values in result.get("by", {}).items():
            metrics = list(next(iter(values.values()))["unfiltered"])
            rows = [
                [
                    " ".join(value.split()),
                    str(found["rows"]),
                    with_interval(found["accuracy"], found["interval"]),
                    *(
                        with_interval(found["unfiltered"][m], None, "", number_form(m))
                        for m in metrics
                    ),
                ]
                for value, found in values.items()
            ]
            header = [column, "rows", "accuracy [95%]", *(METRICS.get(m, m) for m in metrics)]
            caption = f"{task} by {column}, the worst first, with unfiltered explanations"
            yield Table(caption, header, rows, 1)


def _threshold_tables(tasks: Tasks) -> Iterator[Table]:
    found = {task: result["threshold"] for task, result in tasks.items() if "threshold" in result}
    if found:
        rows = [
            [
                task,
                f"{t['target']:g}",
                "-" if t["confidence"] is None else str(t["confidence"]),
                figure(t["coverage"]),
                figure(t["accuracy"]),
            ]
            for task, t in found.items()
        ]
        header = [
            "task",
            "target",
            "confidence from",
            "percent left to the model",
            "their accuracy",
        ]
        yield Table("The confidence that reaches the target accuracy", header, rows, 1)
    found = {task: result["review"] for task, result in tasks.items() if "review" in result}
    if found:
        rows = [
            [
                task,
                str(r["min_confidence"]),
                str(r["rows"]),
                figure(r["coverage"]),
                figure(r["accuracy"]),
            ]
            for task, r in found.items()
        ]
        header = ["task", "under", "rows to review", "percent left to the model", "their accuracy"]
        yield Table("Answers that need review", header, rows, 1)
