"""A run's learning curves and task mix, as one picture."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Log = Sequence[Mapping[str, Any]]


def draw_curves(steps: Log, validations: Log) -> str:
    """A data URL of an SVG, from the lines of metrics.jsonl and validation.jsonl."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3), layout="constrained")
    panels = list(figure.subplots(1, 3 if validations else 2))
    loss, mix, tasks = panels[0], panels[-1], list(steps[0]["examples"])
    numbers, checked = [row["step"] for row in steps], [row["step"] for row in validations]

    by_task = len(tasks) > 1 and "task_loss" in steps[-1]
    mean = np.array([row["loss"] for row in steps], float)
    loss.plot(numbers, mean, color="0.45", lw=1, label="training")
    for index, task in enumerate(tasks):
        if by_task:
            own = {row["step"]: row.get("task_loss", {}).get(task) for row in steps}
            points = [point for point in own.items() if point[1] is not None]
            loss.plot(
                *np.reshape(points, (-1, 2)).T, color=f"C{index}", lw=0.8, alpha=0.6, label=task
            )
        if validations and task in validations[0]["tasks"]:
            for panel, name in ((loss, "loss"), (panels[1], "accuracy")):
                values = np.array([row["tasks"][task][name] for row in validations], float)
                panel.plot(checked, values, "o-", color=f"C{index}", ms=4, label=f"{task}, val")
    loss.set_title("Loss")
    if validations:
        panels[1].set(title="Validation accuracy", ylim=(0, 103))

    seen = np.cumsum([[row["examples"][task] for task in tasks] for row in steps], axis=0)
    mix.stackplot(
        numbers, (100 * seen / seen.sum(axis=1, keepdims=True)).T, labels=tasks, alpha=0.8
    )
    mix.set(title="Task mix so far, in percent", ylim=(0, 100))
    for panel in panels:
        panel.set_xlabel("step")
        panel.legend(fontsize=8)
        panel.spines[["top", "right"]].set_visible(False)

    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()
