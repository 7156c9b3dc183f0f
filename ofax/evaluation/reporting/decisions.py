"""The tables that say where a model fails, and when a person should take over."""

from collections.abc import Iterator, Mapping

from ofax.common.console import figure, with_interval
from ofax.evaluation.reporting.formats import Table, label, number_form
from ofax.evaluation.statistics.labels import MOST_ANSWERS
from ofax.results import Decisions, Slice, Threshold

_WIDEST_CELL = 100
_OUTCOME = ["percent left to the model", "their accuracy"]


def decision_tables(tasks: Mapping[str, Decisions]) -> Iterator[Table]:
    yield from (_labels(task, result) for task, result in tasks.items() if "labels" in result)
    thresholds = []
    reviews = []
    for task, result in tasks.items():
        yield from (_slices(task, *pair) for pair in result.get("by", {}).items())
        if threshold := result.get("threshold"):
            thresholds.append([task, *_threshold_cells(threshold)])
        for column, slices in result.get("by", {}).items():
            thresholds += (
                [f"  {column}: {_short(value)}", *_threshold_cells(own["threshold"])]
                for value, own in slices.items()
                if "threshold" in own
            )
        if review := result.get("review"):
            outcome = map(figure, (review["coverage"], review["accuracy"]))
            reviews.append([task, str(review["min_confidence"]), str(review["rows"]), *outcome])
    header = ["task", "target", "confidence from", *_OUTCOME]
    yield Table("The confidence that reaches the target accuracy", header, thresholds)
    yield Table("Answers that need review", ["task", "under", "rows to review", *_OUTCOME], reviews)


def _threshold_cells(threshold: Threshold) -> list[str]:
    confidence = "-" if threshold["confidence"] is None else str(threshold["confidence"])
    outcome = map(figure, (threshold["coverage"], threshold["accuracy"]))
    return [f"{threshold['target']:g}", confidence, *outcome]


def column_filter(column: str) -> str:
    """Its name among a report's filters."""
    return f"by {column}"


def _labels(task: str, result: Decisions) -> Table:
    labels = result["labels"]
    is_few = len(labels) <= MOST_ANSWERS
    asked = sorted((a for a in labels if labels[a]["rows"]), key=lambda a: labels[a]["f1"])
    rows: list[list[str]] = []
    examples = {}
    for answer in labels if is_few else asked[:MOST_ANSWERS]:
        found = labels[answer]
        shares = map(figure, (found["precision"], found["recall"], found["f1"]))
        counts = result["confusion"][answer]
        shown = list(counts) if is_few else [max(counts, key=counts.__getitem__)]
        cells = [_short(answer), str(found["rows"]), *shares]
        if found["rows"]:
            examples[len(rows), 0] = {"task": task, "right": answer}
        for other in shown:
            if counts[other]:
                examples[len(rows), len(cells)] = {"task": task, "right": answer, "said": other}
            cells.append(str(counts[other]) if is_few else _short(other))
        rows.append(cells)
    said = [f"said {_short(answer)}" for answer in counts] if is_few else ["most often said"]
    which = "Each answer" if is_few else f"The {len(rows)} weakest of the {len(labels):,} answers"
    header = ["right answer", "rows", "precision", "recall", "F1", *said]
    caption = f"{which} of {task}, and what it was taken for"
    return Table(caption, header, rows, examples=examples)


def _short(cell: str) -> str:
    text = " ".join(cell.split())
    return text if len(text) <= _WIDEST_CELL else f"{text[: _WIDEST_CELL - 3]}..."


def _slices(task: str, column: str, slices: Mapping[str, Slice]) -> Table:
    rows = []
    for value, found in slices.items():
        accuracy = with_interval(found["accuracy"], found["interval"])
        metrics = found["unfiltered"]
        cells = (with_interval(metrics[name], None, form=number_form(name)) for name in metrics)
        rows.append([_short(value), str(found["rows"]), accuracy, *cells])
    header = [column, "rows", "accuracy [95%]", *map(label, metrics)]
    caption = f"{task} by {column}, the worst first, with unfiltered explanations"
    filters = ({"task": task, column_filter(column): value} for value in slices)
    return Table(caption, header, rows, examples={(n, 0): own for n, own in enumerate(filters)})
