"""The table of a model's boxes, beside what a fixed box gets."""

from collections.abc import Iterator, Mapping

from ofax.common.console import figure, with_interval
from ofax.evaluation.reporting.formats import Table
from ofax.results import BoxFigures, BoxScores, TaskScores

_NOT_AHEAD = "its boxes are not shown to be better than a fixed box."


def box_table(tasks: Mapping[str, TaskScores]) -> Table:
    rows = []
    for task, result in tasks.items():
        if found := result.get("boxes"):
            rows.append([task, *_cells(found)])
            rows += (
                [f"- {own['question']:.100}", *_cells(own)] for own in found.get("questions", ())
            )
    header = ["task", "rows", "true boxes", "pointing [95%]", "floor", "boxes found [95%]", "floor"]
    return Table("Boxes, of all answers. The floor is what a fixed box gets", header, rows)


def _cells(found: BoxFigures) -> Iterator[str]:
    yield str(found["rows"])
    yield str(found["true_boxes"])
    for each in (found["pointing"], found["boxes_found"]):
        yield with_interval(each["value"], each["interval"])
        yield figure(each["floor"])


def box_notes(found: BoxScores) -> Iterator[str]:
    if found["broken"]:
        yield f"{found['broken']:,} broken box(es) were dropped from its replies."
    if not found["predicted_boxes"]:
        yield "its rows have evidence, and the replies have no boxes."
    elif not found["pointing"]["ahead"]:
        yield _NOT_AHEAD
    else:
        for own in found.get("questions", ()):
            if own["true_boxes"] and not own["pointing"]["ahead"]:
                yield f'for "{own["question"]:.100}" {_NOT_AHEAD}'
