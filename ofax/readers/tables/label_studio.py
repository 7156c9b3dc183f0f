"""Label Studio's exports as plain rows: JSON, JSON-MIN and CSV.

Its rectangles are in percent, and turn about their top left corner. A task that was submitted
without any has nothing to point at.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ofax.errors import OfaxError
from ofax.readers.fields.cells import parse_written, plain_value
from ofax.readers.rows import Fields, is_number

_SIDES = ("x", "y", "width", "height")


class Annotation(Fields):
    def __init__(self, raw: Fields, column: str) -> None:
        super().__init__({**raw.values, column: raw.get(column)}, raw.origin)
        self.column = column
        """Of its rectangles, under whichever name the project gave their tool."""

    @property
    def is_submitted(self) -> bool:
        return plain_value(self.get("annotation_id")) is not None

    def boxes(self) -> list[dict[str, Any]] | None:
        """Each with its phrase, and its corners in fractions. None if nobody has seen the task."""
        if not self.is_submitted:
            return None
        return list(map(_as_box, _rectangles(self.get(self.column))))


def annotations(rows: Iterable[Fields]) -> Iterator[Fields]:
    """The rows of any other table pass unchanged."""
    rows = iter(rows)
    first = list(itertools.islice(rows, 1))
    if not first or not (_is_task(first[0]) or "annotation_id" in first[0].values):
        return itertools.chain(first, rows)
    flat = [each for row in (*first, *rows) for each in (_flat(row) if _is_task(row) else [row])]
    columns = {name for row in flat for name, cell in row.values.items() if _rectangles(cell)}
    if len(columns) > 1:
        raise OfaxError(
            f"{flat[0].origin}: both {' and '.join(sorted(columns))} hold rectangles. Keep one."
        )
    return iter([Annotation(row, *columns) for row in flat] if columns else flat)


def _is_task(row: Fields) -> bool:
    return isinstance(row.get("data"), Mapping) and isinstance(row.get("annotations"), list)


def _flat(task: Fields) -> Iterator[Fields]:
    """As JSON-MIN has it: a row for each annotation, with a column for each tool."""
    asked = {"id": task.get("id"), **task.get("data")}
    every = (Fields(each, task.origin) for each in task.get("annotations"))
    submitted = [each for each in every if not each.get("was_cancelled")]
    if not submitted:
        yield Fields(asked, task.origin)
    for annotation in submitted:
        cells = _cells([Fields(each, task.origin) for each in annotation.get("result") or ()])
        number = annotation.get("id") or 0
        origin = f"{task.origin} (annotation {number})" if submitted[1:] else task.origin
        yield Fields(asked | cells | {"annotation_id": number}, origin)


def _cells(results: list[Fields]) -> dict[str, Any]:
    """A label or a text that belongs to a rectangle comes as a result with that one's id."""
    cells: dict[str, Any] = {}
    regions: dict[Any, dict[str, Any]] = {}
    for place, result in enumerate(results):
        value = result.get("value")
        tool = str(result.get("from_name"))
        if not isinstance(value, Mapping):
            continue
        if value.keys() >= set(_SIDES):
            key = str(result.get("id") or place)
            if key not in regions:
                regions[key] = {}
                cells.setdefault(tool, []).append(regions[key])
            regions[key] |= {**result.values, **value}
        else:
            said = value.get(str(result.get("type")), value.get("text", value))
            cells[tool] = said[0] if isinstance(said, list) and len(said) == 1 else said
    return cells


def _rectangles(cell: Any) -> list[Mapping[str, Any]]:
    is_written = isinstance(cell, str) and "original_width" in cell
    value = parse_written(cell) if is_written else plain_value(cell)
    needed = {*_SIDES, "original_width", "original_height"}
    listed = value if isinstance(value, list) else []
    return [each for each in listed if isinstance(each, Mapping) and each.keys() >= needed]


def _as_box(region: Mapping[str, Any]) -> dict[str, Any]:
    """A turned rectangle gives the upright one around it."""
    values = [region[name] for name in (*_SIDES, "original_width", "original_height")]
    rotation = region.get("rotation") or 0
    if not all(map(is_number, [*values, rotation])) or min(values[2:]) <= 0:
        raise OfaxError(f"the rectangle {dict(region)!r:.200} has no size. Draw it again.")
    x, y, width, height, across, down = values
    cos = math.cos(math.radians(rotation))
    sin = math.sin(math.radians(rotation))
    offsets = list(itertools.product((0, width), (0, height)))
    xs = [x + dx * cos - dy * sin * down / across for dx, dy in offsets]
    ys = [y + dx * sin * across / down + dy * cos for dx, dy in offsets]
    corners = (min(max(each / 100, 0), 1) for each in (min(xs), min(ys), max(xs), max(ys)))
    return {"phrase": _phrase(region), **dict(zip(("x1", "y1", "x2", "y2"), corners, strict=True))}


def _phrase(region: Mapping[str, Any]) -> Any:
    """Words that were typed for the rectangle, or else its label."""
    meta = region.get("meta")
    noted = meta.get("text") if isinstance(meta, Mapping) else None
    named = region.get("text") or noted or region.get("rectanglelabels") or region.get("labels")
    return named[0] if isinstance(named, list) and named else named
