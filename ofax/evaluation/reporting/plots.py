"""A report's plots. Each is an SVG of its own, by its title, so that they wrap on a phone."""

import base64
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ofax.evaluation.rows import Row, by_task
from ofax.evaluation.statistics.calibration import bins_of

Log = Sequence[Mapping[str, Any]]


class Plots(dict[str, str]):
    @contextmanager
    def add(self, title: str, across: str = "step") -> Iterator[Any]:
        from matplotlib.figure import Figure

        figure, picture = Figure(figsize=(4.2, 3)), io.BytesIO()
        yield (axes := figure.add_axes((0.14, 0.16, 0.83, 0.74)))
        axes.set(title=title, xlabel=across)
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[1]:
            axes.legend(fontsize=8)
        figure.savefig(picture, format="svg", metadata={"Date": None})
        self[title] = "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()


def _series(log: Log, *path: str) -> Any:
    """The steps and values of a nested figure, wherever the log has it."""
    points = []
    for row in log:
        value: Any = row
        for name in path:
            value = (value or {}).get(name)
        if value is not None:
            points.append((row["step"], value))
    return np.reshape(points, (-1, 2)).T


def training_plots(steps: Log, validations: Log) -> Plots:
    """From the lines of metrics.jsonl and validation.jsonl."""
    plots, tasks, rewarded = Plots(), list(steps[0]["examples"]), "reward" in steps[-1]
    colours = {task: f"C{index}" for index, task in enumerate(tasks)}
    validated = [task for task in tasks if validations and task in validations[0]["tasks"]]
    if rewarded:
        with plots.add("Mean reward") as axes:
            axes.plot(*_series(steps, "reward"), color="0.2", label="weighted sum")
            for name in steps[-1]["rewards"]:
                axes.plot(*_series(steps, "rewards", name), lw=0.8, label=f" {name}")
        with plots.add("Tokens in a sampled output") as axes:
            axes.plot(*_series(steps, "output_tokens"))
        with plots.add("Share of prompts without a gradient") as axes:
            axes.plot(*_series(steps, "flat_groups"))
            axes.set_ylim(0, 1.03)
    with plots.add("Loss on the target replies") as axes:
        if not rewarded:
            axes.plot(*_series(steps, "loss"), color="0.45", lw=1, label="training")
        by_task = "task_loss" in steps[-1] and (rewarded or len(tasks) > 1)
        for task in tasks if by_task else ():
            axes.plot(
                *_series(steps, "task_loss", task),
                color=colours[task],
                lw=0.8,
                alpha=0.6,
                label=task,
            )
        for task in validated:
            points = _series(validations, "tasks", task, "loss")
            axes.plot(*points, "o-", color=colours[task], ms=4, label=f"{task}, val")
    if validated:
        with plots.add("Validation accuracy") as axes:
            for task in validated:
                points = _series(validations, "tasks", task, "accuracy")
                axes.plot(*points, "o-", color=colours[task], ms=4, label=task)
            axes.set_ylim(0, 103)
    if tasks[1:]:
        seen = np.cumsum([[row["examples"][task] for task in tasks] for row in steps], axis=0)
        with plots.add("Task mix so far, in percent") as axes:
            shares = (100 * seen / seen.sum(axis=1, keepdims=True)).T
            axes.stackplot([row["step"] for row in steps], shares, labels=tasks, alpha=0.8)
            axes.set_ylim(0, 100)
    return plots


def confidence_plots(rows: Sequence[Row], credit: Callable[[Row], float]) -> Plots:
    plots = Plots()
    found = {
        task: np.array([(row.said.confidence, credit(row) > 0) for row in own], float).T
        for task, own in by_task([row for row in rows if row.labelled]).items()
        if all(row.said.confidence is not None for row in own)
    }
    if not found:
        return plots
    with plots.add("Reliability", "confidence (a dot's area shows its rows)") as axes:
        axes.plot([0, 100], [0, 100], ":", color="0.45", label="calibrated")
        for task, (confidence, right) in found.items():
            bins = bins_of(confidence)
            bins = bins[:, bins.any(0)]
            means = [100 * values @ bins / bins.sum(0) for values in (confidence, right)]
            axes.scatter(*means, s=8 + 200 * bins.mean(0), alpha=0.7, label=task)
        axes.set(xlim=(-4, 106), ylim=(-6, 108), ylabel="percent right")
    with plots.add("Accuracy against coverage", "percent answered, the surest first") as axes:
        for task, (confidence, right) in found.items():
            kept = np.arange(1, len(right) + 1)
            accuracy = 100 * right[np.argsort(-confidence, kind="stable")].cumsum() / kept
            axes.plot(100 * kept / len(right), accuracy, label=task)
        axes.set(xlim=(0, 100), ylim=(0, 103), ylabel="percent right")
    return plots
