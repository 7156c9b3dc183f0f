"""What a sweep ends with: a table, summary.json, a plot, and best.json for `--config`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ofax.common.console import figure, table
from ofax.common.files import atomic_file, is_run, write_json
from ofax.common.text import read_stored_object
from tuning import folder
from tuning.folder import Trial
from tuning.space import Space

SUMMARY, BEST, PLOT = "summary.json", "best.json", "sweep.png"


def _entry(trial: Trial, metric: str) -> dict[str, Any]:
    """A trial's score is that of its best validation, as is the model that it kept."""
    note = trial.note()
    rated = [
        (value, row)
        for row in trial.validations()
        if (value := folder.objective(row, metric)) is not None
    ]
    failed = note["status"] not in (folder.COMPLETED, folder.STOPPED)
    value, best = max(rated, key=lambda pair: pair[0]) if rated and not failed else (None, None)
    info = trial.run.info() if is_run(trial.path) else {}
    return {
        **note["point"],
        "score": best and folder.metric_value(best, metric),
        "val_loss": best and best["loss"],
        "objective": value,
        "status": note["status"],
        "cause": note["cause"],
        "examples": trial.steps() * note["point"]["batch_size"],
        "run": trial.path.name,
        "mlflow_run_id": info.get("mlflow", {}).get("run_id"),
    }


def _over_seeds(entries: Sequence[dict[str, Any]], space: Space) -> list[dict[str, Any]]:
    """Each setting that has a score from every seed, the best mean first. Its run is that of the
    first seed, and not of the luckiest.
    """
    groups: dict[str, dict[int, dict[str, Any]]] = defaultdict(dict)
    for entry in entries:
        if entry["objective"] is not None:
            groups[str(space.setting(entry))][entry["seed"]] = entry
    settings = [
        {
            **group[space.seeds[0]],
            **{k: fmean(e[k] for e in group.values()) for k in ("score", "val_loss", "objective")},
            "sd": stdev(entry["score"] for entry in group.values()),
            "seeds": space.seeds,
        }
        for group in groups.values()
        if len(group) == len(space.seeds)
    ]
    return sorted(settings, key=lambda setting: -setting["objective"])


def summarise(sweep: Path, space: Space, metric: str, parent: str | None) -> dict[str, Any]:
    """The winner is the best of the trials that ran to their end."""
    entries = [_entry(trial, metric) for trial in folder.trials(sweep)]
    entries.sort(
        key=lambda e: (
            e["status"] != folder.COMPLETED,
            e["objective"] is None,
            -(e["objective"] or 0),
        )
    )
    best = entries[0] if entries and entries[0]["objective"] is not None else None
    settings = _over_seeds(entries, space) if space.seeds else None
    if settings is not None:
        best = settings[0] if settings else None
    summary = {
        "format_version": folder.FORMAT_VERSION,
        "metric": metric,
        "best": best,
        "trials": entries,
        "settings": settings,
        "examples_spent": sum(entry["examples"] for entry in entries),
        "examples_without_asha": space.budget * len(entries),
        "mlflow_run_id": parent,
    }
    write_json(sweep / SUMMARY, summary)
    if best:
        config = read_stored_object(sweep / best["run"] / "config.json")
        write_json(sweep / BEST, {name: value for name, value in config.items() if name != "out"})
        _plot(entries, best, metric, sweep / PLOT)
    return summary


def _gist(cause: str) -> str:
    """One line of a cause, without a last sentence that only leads into a list."""
    line = cause.splitlines()[-1 if "Traceback" in cause else 0]
    return re.sub(r"(?<=\.) [^.]*:$", "", line)


def describe(summary: Mapping[str, Any], axes: Sequence[str]) -> str:
    def values(entry: Mapping[str, Any], names: Sequence[str]) -> list[str]:
        return [f"{entry[n]:.3g}" if isinstance(entry[n], float) else str(entry[n]) for n in names]

    rows = [
        [
            entry["status"],
            *values(entry, axes),
            f"{entry['examples']:,}",
            figure(entry["score"], 2),
            figure(entry["val_loss"], 3),
        ]
        for entry in summary["trials"]
    ]
    causes = [
        f"{entry['run']}: {_gist(entry['cause'])}"
        for entry in summary["trials"]
        if entry["cause"] and entry["status"] != folder.STOPPED
    ]
    share = summary["examples_spent"] / summary["examples_without_asha"]
    spent = f"The trials saw {share:.0%} of the examples that running all to the end would take."
    header = ["status", *axes, "examples", summary["metric"], "val loss"]
    lines = [table(header, rows), ""]
    if summary["settings"]:
        shared = [name for name in axes if name != "seed"]
        means = [
            [*values(s, shared), f"{s['score']:.2f} ± {s['sd']:.2f}"] for s in summary["settings"]
        ]
        lines += [table([*shared, f"{summary['metric']}, mean ± sd over seeds"], means, 0), ""]
    return "\n".join([*lines, *causes, spent])


def _plot(
    entries: Sequence[Mapping[str, Any]], best: Mapping[str, Any], metric: str, path: Path
) -> None:
    from matplotlib.figure import Figure

    picture = Figure(figsize=(7.5, 4), layout="constrained")
    panel = picture.subplots()
    for index, size in enumerate(sorted({entry["batch_size"] for entry in entries})):
        panel.plot([], [], "o", color=f"C{index}", label=f"batch size {size}")
        for entry in (entry for entry in entries if entry["batch_size"] == size):
            if entry["score"] is None:  # Drawn on the axis, as it has no score.
                where: dict[str, Any] = {"transform": panel.get_xaxis_transform(), "clip_on": False}
                panel.plot(entry["lr"], 0, "x", color=f"C{index}", ms=7 + 3 * index, **where)
            else:
                fill = None if entry["status"] == folder.COMPLETED else "none"
                panel.plot(
                    entry["lr"], entry["score"], "o", color=f"C{index}", ms=7 + 3 * index, mfc=fill
                )
    panel.plot([], [], "o", color="black", mfc="none", label="stopped early")
    panel.plot([], [], "x", color="black", label="diverged or failed")
    panel.annotate("best", (best["lr"], best["score"]), xytext=(9, -3), textcoords="offset points")
    panel.set(xscale="log", xlabel="learning rate", ylabel=f"best validation {metric}")
    picture.legend(loc="outside right upper")
    with atomic_file(path) as file:
        picture.savefig(file, format="png", dpi=120)
