"""A table's true boxes, and a system's, each in its own form."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ofax.errors import OfaxError
from ofax.evaluation.rows import Row
from ofax.readers.fields.evidence import FORMATS_IN_WORDS, SHARES, fits, has_area
from ofax.readers.fields.row import TableRow
from ofax.records import boxes_in


class BoxFormats(NamedTuple):
    """Of the columns evidence and predicted_evidence."""

    true: str | None = None
    predicted: str | None = None


CORNERS = BoxFormats()
_MOST_BROKEN = 0.2
"""Of a system's boxes. Beyond that, they are in another form."""


def with_boxes(row: Row, cells: TableRow, formats: BoxFormats, *, has_data: bool) -> Row:
    """Boxes in fractions get a canvas of 1 x 1, until the data gives the picture's size."""
    if "predicted_evidence" not in cells.headers:
        return row
    is_alone = cells.header("predicted_evidence").lower() == "evidence"
    said_format = formats.predicted or (formats.true if is_alone else None)
    said = cells.evidence(said_format, "predicted_evidence")
    true = None if has_data else cells.evidence(formats.true)
    units = {each.in_shares for each in (said, true) if each and each.boxes}
    if len(units) > 1:
        raise OfaxError(
            f"{cells.origin}: one side's boxes are in pixels, and the other's in fractions of the "
            "picture. Give --data, which has the picture's size."
        )
    example = replace(
        row.example, evidence=true.boxes if true else None, canvas=SHARES if True in units else None
    )
    return replace(
        row, example=example, said=replace(row.said, evidence=said.boxes if said else None)
    )


def without_broken_boxes(rows: Sequence[Row]) -> list[Row]:
    """A box that has no area, or lies outside its picture, is dropped and counted."""
    mended = list(map(_without_broken, rows))
    given, kept = ([len(boxes_in(row.said.evidence)) for row in each] for each in (rows, mended))
    broken = sum(given) - sum(kept)
    if broken > max(_MOST_BROKEN * sum(given), 1):
        first = next(row for row, a, b in zip(rows, given, kept, strict=True) if a > b)
        raise OfaxError(
            f"{first.origin}: a predicted box cannot be one of its picture, and nor can "
            f"{broken - 1:,} more of {sum(given):,}. Say which form they have, with "
            f"--predicted-box-format: {FORMATS_IN_WORDS}."
        )
    return mended


def _without_broken(row: Row) -> Row:
    if not row.said.evidence:
        return row
    canvas = row.example.canvas
    whole = {
        phrase: [box for box in own if has_area(box) and (not canvas or fits(box, canvas))]
        for phrase, own in row.said.evidence.items()
    }
    lost = len(boxes_in(row.said.evidence)) - len(boxes_in(whole))
    evidence = {phrase: own for phrase, own in whole.items() if own}
    broken = (row.said.broken_boxes or 0) + lost
    return replace(row, said=replace(row.said, evidence=evidence, broken_boxes=broken or None))
