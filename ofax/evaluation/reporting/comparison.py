"""Two systems' differences, as a table for each task."""

from ofax.common.console import with_interval
from ofax.evaluation.reporting.formats import RENDERERS, Table, highest, label, number_form
from ofax.evaluation.reporting.notes import (
    describe_flattering,
    describe_gap,
    describe_method,
    name_protocol,
)
from ofax.results import Comparison, TaskComparison
from ofax.verdict import verdicts


def render_comparison(result: Comparison, form: str = "text") -> str:
    tables = [_table(task, result) for task in result["tasks"]]
    sides = {
        f"the {side}": {
            t: guess for t, found in result["tasks"].items() if (guess := found["guess"][side])
        }
        for side in ("first", "second")
    }
    notes = describe_method(result) + result["warnings"] + result["notes"]
    return RENDERERS[form](tables, notes, verdicts(sides))


def describe_gaps(found: TaskComparison) -> str:
    gaps = {
        side: describe_gap(found["soft_accuracy"][side], found["lenient_accuracy"][side])
        for side in ("first", "second")
    }
    return "; ".join(f"the {side} scores {gap}" for side, gap in gaps.items() if gap)


def _table(task: str, result: Comparison) -> Table:
    found = result["tasks"][task]
    protocol = name_protocol(result["protocol"], untuned="untuned" in result["method"])
    caption = f"{task}, {protocol}: {found['rows']} rows, "
    caption += f"{found['rows_both_right']} right in both"
    if max(result["seeds"].values()) > 1:
        caption += ". Means over {first} and {second} seed(s)".format(**result["seeds"])
    for side, decoding in result["decoding"].items():
        caption += f". The {side} was decoded with {decoding}" if decoding else ""
    caption += describe_flattering({task: found})
    entries = [("accuracy", "", ".1f", found["accuracy"])]
    if describe_gaps(found):
        caption += f". Strict and lenient accuracy disagree: {describe_gaps(found)}"
        entries.append(("accuracy", "lenient", ".1f", found["lenient_accuracy"]))
    for view in ("filtered", "unfiltered", "both_right"):
        words = view.replace("_", " ")
        entries += ((label(m), words, number_form(m), entry) for m, entry in found[view].items())
    rows: list[list[str]] = []
    best: set[tuple[int, int]] = set()
    for name, words, form, entry in entries:
        sides = [entry["first"], entry["second"]]
        if sides != [None, None]:
            best.update((len(rows), 2 + side) for side in highest(sides, form))
            difference = with_interval(entry["difference"], entry["interval"], "+", form)
            rows.append(
                [name, words, *(with_interval(s, None, "", form) for s in sides), difference]
            )
    header = ["metric", "view", "first", "second", "difference [95%]"]
    return Table(caption, header, rows, 2, frozenset(best))
