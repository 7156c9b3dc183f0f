"""A table, and how the terminal, Markdown and LaTeX show it."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tabulate import tabulate

from ofax.common.console import alignment, printable, table
from ofax.evaluation.metrics import METRICS
from ofax.evaluation.metrics.judge import JUDGE

_IN_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "≤": r"$\le$", "≥": r"$\ge$", "\u2212": "$-$"}
)


@dataclass(frozen=True)
class Table:
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    """How many columns, from the left, hold names rather than figures."""
    best: frozenset[tuple[int, int]] = frozenset()
    """The row and column of each cell that LaTeX sets in bold."""
    examples: Mapping[tuple[int, int], Mapping[str, str]] = field(default_factory=dict)
    """By a cell's row and column, the filters under which a report shows its examples."""


def label(metric: str) -> str:
    return METRICS[metric].label if metric in METRICS else metric


def number_form(metric: str) -> str:
    """A user's own metric may be on any scale."""
    return ".1f" if metric in (*METRICS, JUDGE) else ".4g"


def _text(tables: list[Table], notes: list[str], verdict: str = "") -> str:
    parts = [f"{t.caption}\n{table(t.header, t.rows, t.labels)}" for t in tables]
    return "\n\n".join([*filter(None, [verdict]), *parts, "\n".join(notes)]) + "\n"


def _markdown(tables: list[Table], notes: list[str], verdict: str = "") -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\|*_<>`&]|\](?=[(\[]))", r"\\\1", " ".join(text.split()))

    parts = [escape(verdict)] if verdict else []
    for t in tables:
        header, *rows = (list(map(escape, row)) for row in (t.header, *t.rows))
        lines = tabulate(rows, header, "pipe", **alignment(header, t.labels))
        parts.append(f"**{escape(t.caption)}**\n\n{lines}")
    return "\n\n".join([*parts, *map(escape, notes)]) + "\n"


def _latex(tables: list[Table], notes: list[str], verdict: str = "") -> str:
    def escape(text: str) -> str:
        return printable(" ".join(text.split())).translate(_IN_LATEX).replace("--", "-{}-")

    parts = [f"% {printable(' '.join(verdict.split()))}"] if verdict else []
    for t in tables:
        cells = [list(map(escape, row)) for row in t.rows]
        for row, column in t.best:
            cells[row][column] = rf"\textbf{{{cells[row][column]}}}"
        # After a line's end, a bracket or a star would be taken for that command's option.
        joined = (" & ".join(row) + r" \\" for row in (map(escape, t.header), *cells))
        header, *rows = (re.sub(r"^(?=[\[*])", "{}", line) for line in joined)
        columns = "l" * t.labels + "r" * (len(t.header) - t.labels)
        lines = [
            r"\begin{table*}\centering\small",
            rf"\begin{{tabular}}{{{columns}}}\toprule",
            header + r" \midrule",
            *rows,
            r"\bottomrule\end{tabular}",
            rf"\caption{{{escape(t.caption)}. {escape(notes[0])}}}",
            r"\end{table*}",
        ]
        parts.append("\n".join(lines))
    remarks = [*notes[1:], "This needs the package booktabs."]
    comments = (f"% {' '.join(remark.split())}" for remark in remarks)
    return "\n".join(["\n\n".join(parts), *comments, ""])


RENDERERS: dict[str, Callable[..., str]] = {
    "text": _text,
    "markdown": _markdown,
    "latex": _latex,
}
FORMATS = (*RENDERERS, "csv")


def highest(values: Sequence[float | None], form: str) -> list[int]:
    """The places of the highest of several figures, with any that look the same."""
    shown = [None if value is None else float(f"{value:{form}}") for value in values]
    known = [value for value in shown if value is not None]
    return [place for place, value in enumerate(shown) if known[1:] and value == max(known)]
