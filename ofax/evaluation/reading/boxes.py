"""A table's true boxes, and a system's, each in its own form."""

from dataclasses import replace
from typing import NamedTuple

from ofax.errors import OfaxError
from ofax.evaluation.rows import Row
from ofax.readers.fields.evidence import SHARES
from ofax.readers.fields.row import TableRow


class BoxFormats(NamedTuple):
    """Of the columns evidence and predicted_evidence."""

    true: str | None = None
    predicted: str | None = None


CORNERS = BoxFormats()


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
