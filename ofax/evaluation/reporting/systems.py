"""Several systems side by side, as a table for each task."""

from collections.abc import Mapping

from ofax.common.csv_files import format_table
from ofax.evaluation.metrics.judge import JUDGE
from ofax.evaluation.reporting.figures import by_view
from ofax.evaluation.reporting.formats import RENDERERS, Table, highest, label, number_form
from ofax.evaluation.reporting.notes import (
    describe_flattering,
    describe_gap,
    describe_judge,
    flattering_counts,
    name_protocol,
)
from ofax.results import Spread, Systems, SystemScores, View
from ofax.verdict import guesses_in, verdicts


def render_systems(summary: Systems, form: str, view: View = "filtered") -> str:
    if form == "csv":
        return _as_csv(summary)
    tables = [
        _table(task, {name: own[task] for name, own in summary.items() if task in own}, view)
        for task in dict.fromkeys(task for tasks in summary.values() for task in tasks)
    ]
    said = verdicts({name: guesses_in(tasks) for name, tasks in summary.items()})
    return RENDERERS[form](tables, ["Mean ± standard deviation over the runs."], said)


def _table(task: str, systems: Mapping[str, SystemScores], view: View) -> Table:
    first = next(iter(systems.values()))
    ran = [name for name in first[view] if any(s[view][name]["runs"] for s in systems.values())]
    protocol = name_protocol(first["protocol"], untuned=first["untuned"])
    caption = f"{task}, {protocol}, {view} explanations"
    if not first["same_rows"]:
        caption += f". Only the {first['rows']:,} rows that all runs hold are scored"
    caption += describe_flattering({task: first})
    if "judge" in first:
        caption += f". {describe_judge(first['judge']).rstrip('.')}"
    if not ran and any(f["runs"] for s in systems.values() for f in s["unfiltered"].values()):
        caption += ". No explanation passed the filter: see --view unfiltered"
    forms = [".1f", *map(number_form, ran)]
    spreads = [[s["accuracy"], *map(s[view].__getitem__, ran)] for s in systems.values()]
    rows = []
    for (name, found), own in zip(systems.items(), spreads, strict=True):
        runs = max(each["runs"] for view in by_view(found).values() for each in view.values())
        rows.append([name, str(runs), *map(_cell, own, forms, [runs] * len(own))])
        if found["decoding"]:
            caption += f". {name} was decoded with {found['decoding']}"
        gap = describe_gap(*(found["accuracies"][kind]["mean"] for kind in ("soft", "lenient")))
        caption += f". {name} scores {gap}" if gap else ""
    best = frozenset(
        (row, 2 + place)
        for place, form in enumerate(forms)
        for row in highest([own[place]["mean"] for own in spreads], form)
    )
    return Table(caption, ["system", "runs", "accuracy", *map(label, ran)], rows, 1, best)


def _cell(figure: Spread, form: str, runs: int) -> str:
    if figure["mean"] is None:
        return "-"
    spread = "" if figure["sd"] is None else f" ± {figure['sd']:{form}}"
    fewer = f" ({figure['runs']} of {runs})" if figure["runs"] < runs else ""
    return f"{figure['mean']:{form}}{spread}{fewer}"


def _as_csv(summary: Systems) -> str:
    lines: list[list[object]] = []
    for system, tasks in summary.items():
        for task, found in tasks.items():
            about = [system, task, found["protocol"], found["decoding"] or "greedy"]
            for view, figures in {"": {"accuracy": found["accuracy"]}, **by_view(found)}.items():
                for metric, spread in figures.items():
                    name = f"judge, model-judged by {found['judge']}" if metric == JUDGE else metric
                    lines.append([*about, view, name, *spread.values()])
            lines += ([*about, "data", *each, "", ""] for each in flattering_counts(found).items())
    header = ["system", "task", "protocol", "decoding", "view", "metric", "mean", "sd", "runs"]
    return format_table(header, lines)
