"""Scores as tables: for the terminal, Markdown, CSV and LaTeX. Each says how it was made."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ofax.common.console import figure, table
from ofax.common.text import format_table
from ofax.evaluation.answers import LENIENCY, describe_gap
from ofax.evaluation.bootstrap import FEWEST_GROUPS
from ofax.evaluation.protocols import METRICS, VIEWS, own_names


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int
    """How many columns, from the left, hold names rather than figures."""


def with_interval(
    value: float | None, bounds: list[float] | None, sign: str = "", form: str = ".1f"
) -> str:
    if value is None or bounds is None:
        return "-" if value is None else f"{value:{sign}{form}}"
    return f"{value:{sign}{form}} [{bounds[0]:{sign}{form}}, {bounds[1]:{sign}{form}}]"


def number_form(metric: str) -> str:
    """A user's own metric may be on any scale."""
    return ".1f" if metric in METRICS else ".4g"


def describe_method(scores: Mapping[str, Any]) -> str:
    method = scores["method"]
    return (
        f"Protocol {scores['protocol']}: {method['accuracy']} accuracy, {method['filter']} filter, "
        f"{method['tokens']} text, BERTScore from {method['bertscore']}."
    )


def describe_unavailable(missing: Mapping[str, str]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, reason in missing.items():
        names.setdefault(reason, []).append(METRICS[name])
    return [f"{', '.join(group)} did not run. {reason}" for reason, group in names.items()]


def describe_missing(scores: Mapping[str, Any]) -> list[str]:
    notes = describe_unavailable(scores["missing"])
    notes += [f"No {part} figures. {reason}" for part, reason in scores["withheld"].items()]
    return notes + [
        f"{task} has no filtered scores: the filter kept none of its rows that have references."
        for task, result in scores["tasks"].items()
        if result.get("kept") == 0 and result["rows"] and "filtered" not in scores["withheld"]
    ]


def _gaps(scores: Mapping[str, Any]) -> str:
    gaps = {
        task: describe_gap(result["accuracies"]["soft"], result["accuracies"]["lenient"])
        for task, result in scores["tasks"].items()
    }
    return "; ".join(f"{task} scores {gap}" for task, gap in gaps.items() if gap)


def score_tables(scores: Mapping[str, Any]) -> list[Table]:
    results = {**scores["tasks"], **({"mean": scores["combined"]} if "combined" in scores else {})}
    answers, explanations = [], []
    for task, result in results.items():
        accuracy = with_interval(result["accuracy"], result["intervals"]["accuracy"])
        answers.append(
            [
                task,
                str(result.get("rows", "")),
                accuracy,
                *map(figure, result["accuracies"].values()),
            ]
        )
        for view in VIEWS:
            count = str(result.get("kept" if view == "filtered" else "explained", ""))
            references = figure(result["references_per_row"]) if "rows" in result else ""
            explanations.append(
                [task, view, count, references, *(figure(result[view][m]) for m in METRICS)]
            )
    sureness = [
        [
            task,
            *map(with_interval, r["calibration"].values(), r["intervals"]["calibration"].values()),
        ]
        for task, r in results.items()
        if "calibration" in r
    ]
    protocol, kinds = f"protocol {scores['protocol']}", next(iter(results.values()))["accuracies"]
    if scores.get("decoding"):
        protocol += f", decoded with {scores['decoding']}"
    if scores.get("limit"):
        protocol += f", on each task's first {scores['limit']:,} rows"
    if gaps := _gaps(scores):  # In the captions, which no form of a table leaves behind.
        protocol += f". Strict and lenient accuracy disagree: {gaps}"
    return [
        Table(f"Answers, {protocol}", ["task", "rows", "accuracy [95%]", *kinds], answers, 1),
        Table(
            f"Explanations, {protocol}",
            ["task", "view", "rows", "refs", *METRICS.values()],
            explanations,
            2,
        ),
        *[Table(f"Confidence, {protocol}", ["task", "ECE [95%]", "AUROC [95%]"], sureness, 1)]
        * bool(sureness),
        *_own_tables(results, protocol),
    ]


def _own_tables(results: Mapping[str, Any], protocol: str) -> list[Table]:
    def cell(result: Mapping[str, Any], view: str, name: str) -> str:
        return with_interval(
            result[view][name], result["intervals"][view][name], "", number_form(name)
        )

    rows = [
        [task, name, *(cell(result, view, name) for view in VIEWS)]
        for task, result in results.items()
        for name in own_names(result["unfiltered"])
    ]
    header = ["task", "metric", *(f"{view} [95%]" for view in VIEWS)]
    return (
        [Table(f"Your own metrics, as the rows' mean, {protocol}", header, rows, 2)] if rows else []
    )


def validation_table(line: Mapping[str, Any]) -> Table:
    rows = [
        [
            task,
            str(r["examples"]),
            figure(r["loss"], 3),
            figure(r["accuracy"]),
            figure(r["bertscore"]),
        ]
        for task, r in line["tasks"].items()
    ]
    header = ["task", "rows", "loss", "accuracy", "BERTScore"]
    return Table(f"Validation at step {line['step']:,}", header, rows, 1)


def _text(tables: list[Table], notes: list[str]) -> str:
    parts = [f"{t.caption}\n{table(t.header, t.rows, t.labels)}" for t in tables]
    return "\n\n".join([*parts, "\n".join(notes)]) + "\n"


def _markdown(tables: list[Table], notes: list[str]) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\|*_<>`&]|\](?=[(\[]))", r"\\\1", " ".join(text.split()))

    parts = []
    for t in tables:
        rule = ["---" if index < t.labels else "---:" for index in range(len(t.header))]
        lines = [f"| {' | '.join(map(escape, row))} |" for row in (t.header, rule, *t.rows)]
        parts.append(f"**{escape(t.caption)}**\n\n" + "\n".join(lines))
    return "\n\n".join([*parts, *map(escape, notes)]) + "\n"


def _latex(tables: list[Table], notes: list[str]) -> str:
    named = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum"}

    def escape(text: str) -> str:
        return re.sub(
            r"[\\~^&%$#_{}]",
            lambda m: f"\\{named[m[0]]}{{}}" if m[0] in named else f"\\{m[0]}",
            " ".join(text.split()),
        ).replace("±", r"$\pm$")

    parts = []
    for t in tables:
        header, *rows = (" & ".join(map(escape, row)) + r" \\" for row in (t.header, *t.rows))
        columns = "l" * t.labels + "r" * (len(t.header) - t.labels)
        lines = [
            r"\begin{table*}\centering\small",
            rf"\begin{{tabular}}{{{columns}}}\hline",
            header + r" \hline",
            *rows,
            r"\hline\end{tabular}",
            rf"\caption{{{escape(t.caption)}. {escape(notes[0])}}}",
            r"\end{table*}",
        ]
        parts.append("\n".join(lines))
    return "\n\n".join(parts) + "\n" + "".join(f"% {escape(note)}\n" for note in notes[1:])


def _csv(scores: Mapping[str, Any]) -> str:
    """One line for each figure, at full precision. One that did not run is an empty cell."""
    rows = [
        [
            scores["protocol"],
            task,
            view,
            name,
            value,
            *(result["intervals"][view][name] or (None, None)),
        ]
        for task, result in {**scores["tasks"], "mean": scores.get("combined")}.items()
        for view in (("accuracies", *VIEWS, "calibration") if result else ())
        for name, value in result.get(view, {}).items()
    ]
    header = ["protocol", "task", "view", "metric", "value", "low", "high"]
    if decoding := scores.get("decoding"):
        header, rows = [*header, "decoding"], [[*row, decoding] for row in rows]
    return format_table(header, rows)


RENDERERS: dict[str, Callable[[list[Table], list[str]], str]] = {
    "text": _text,
    "markdown": _markdown,
    "latex": _latex,
}
FORMATS = (*RENDERERS, "csv")


_NOTES = {
    "unlabelled": "{:,} more row(s) have no right answer. They were predicted, and not scored.",
    "cut": "{:,} output(s) were cut off by the limit on their length. Raise --max-new-tokens.",
    "by_character": "its script is not Latin, so n-grams are of Unicode words or of characters.",
    "majority_ties": "in {} rows the majority is a tie, given to the first.",
    "untaught_full_stops": "in {:,} row(s) a reference ends in a full stop, which models are "
    "taught to drop. So even perfect outputs score under 100 on BERTScore and untokenised text.",
}


def score_notes(scores: Mapping[str, Any]) -> list[str]:
    notes = [describe_method(scores), *describe_missing(scores)]
    if scores.get("rows_absent"):
        notes.append(f"The file lacks {scores['rows_absent']:,} of the data's rows.")
    notes += [LENIENCY] if _gaps(scores) else []
    if any(
        r["accuracy"] is not None and not r["intervals"]["accuracy"]
        for r in scores["tasks"].values()
    ):
        notes.append(
            f"There is no interval where all rows agree, or under {FEWEST_GROUPS} pictures."
        )
    for task, result in scores["tasks"].items():
        counted = [key for key in _NOTES if result[key]]
        if "accuracies" in scores["withheld"]:  # No row is expected to have an answer.
            counted = [key for key in counted if key != "unlabelled"]
        notes += [f"{task}: {_NOTES[key].format(result[key])}" for key in counted]
        ciders = [result[view]["cider"] is not None for view in ("filtered", "unfiltered")]
        if result["kept"] and ciders == [False, True] and "filtered" not in scores["withheld"]:
            notes.append(f"{task}: filtered CIDEr needs right answers whose references differ.")
        if "selection_score" in result:
            notes.append(f"{task}: e-ViL's selection score is {figure(result['selection_score'])}.")
    return notes


def render_scores(scores: Mapping[str, Any], form: str = "text") -> str:
    if form == "csv":
        return _csv(scores)
    return RENDERERS[form](score_tables(scores), score_notes(scores))
