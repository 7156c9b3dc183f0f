"""A cell of boxes, in any of the forms in which people have them.

Four bare numbers do not say which form they are in, so they are corners unless a flag says
otherwise. Named fields do say it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ofax.common.csv_files import field_key
from ofax.common.text import plain
from ofax.errors import OfaxError
from ofax.readers.fields.cells import parse_written, plain_value
from ofax.readers.rows import is_number, is_text
from ofax.records import MAX_BOXES, Box, Evidence, Size, rescaled


class Layout(NamedTuple):
    numbers: str
    """corners; size, after the top left corner; or centre, before the size."""
    whole: int | None = None
    """What a whole side of the picture counts. None for pixels."""


BoxFormat = Literal["corners", "coco", "yolo", "fractions", "percent", "thousandths"]
BOX_FORMATS = {
    "corners": Layout("corners"),
    "coco": Layout("size"),
    "yolo": Layout("centre", 1),
    "fractions": Layout("corners", 1),
    "percent": Layout("corners", 100),
    "thousandths": Layout("corners", 1000),
}
FORMATS_IN_WORDS = (
    "coco is left, top, width and height; yolo is centre and size from 0 to 1; fractions, percent "
    "and thousandths are corners on those scales"
)
SHARES = (1.0, 1.0)
"""The size of any picture, for boxes in fractions of it."""

_NAMED = {
    "corners": ("x1 y1 x2 y2", "x0 y0 x1 y1", "xmin ymin xmax ymax", "left top right bottom"),
    "size": ("x y width height", "x y w h", "left top width height"),
    "centre": ("xcenter ycenter width height", "centerx centery width height", "cx cy w h"),
}
_BOX_FIELDS = ("bbox", "bboxes", "box", "boxes", "bndbox")
_PHRASE_FIELDS = ("phrase", "text", "label", "labels", "name", "category", "class")
_EXAMPLE = '{"purple cell": [10, 20, 110, 220]}'
_SLACK = 0.01
"""Of a side. People's boxes jut out by a little, and Pascal VOC counts pixels from 1."""


class _Stated(NamedTuple):
    corners: Box
    is_share: bool
    is_bare: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class StatedEvidence:
    """Corners, before their picture has been opened."""

    boxes: dict[str, list[list[float]]]
    in_shares: bool
    is_guessed: bool
    """It has bare numbers, and no flag said that they are corners."""

    def in_pixels(self, size: Size) -> Evidence:
        """A box that only juts out is trimmed."""
        boxes = rescaled(self.boxes, SHARES, size) if self.in_shares else self.boxes
        return {
            phrase: [_within(box, size, phrase) for box in own] for phrase, own in boxes.items()
        }


def _within(box: Sequence[float], size: Size, phrase: str) -> list[float]:
    width, height = size
    if not fits(box, size):
        remedy = f"Correct it, or give --box-format: {FORMATS_IN_WORDS}."
        if fits(box, (height, width)):
            remedy += " If the photo is stored on its side, give the box as a viewer shows it."
        raise OfaxError(
            f"the box {_spelt(box)} of {phrase!r} goes outside its picture, which is {width:g} x "
            f"{height:g}. {remedy}"
        )
    return [round(float(min(max(x, 0), side)), 2) for x, side in zip(box, size * 2, strict=True)]


def fits(box: Sequence[float], size: Size) -> bool:
    spans = zip(box[:2], box[2:], size, strict=True)
    return all(
        -1 - _SLACK * side <= start < side and 0 < end <= side + 1 + _SLACK * side
        for start, end, side in spans
    )


def _spelt(values: Sequence[float]) -> str:
    return f"[{', '.join(f'{value:.6g}' for value in values)}]"


def read_evidence(
    cell: Any, box_format: str | None, *, is_said: bool = False
) -> StatedEvidence | None:
    """None for a blank cell, whose boxes are unknown. What a system `is_said` to have given may
    have boxes that cannot be, which are left to the caller.
    """
    value = plain_value(cell)
    if value is None:
        return None
    parsed = parse_written(" ".join(value.split())) if isinstance(value, str) else value
    pairs = list(_pairs(parsed, value))
    if len(pairs) > MAX_BOXES:
        raise OfaxError(f"it has over {MAX_BOXES} boxes. Keep those that the reason needs.")
    stated = [(_checked_phrase(phrase), _read_box(box, box_format)) for phrase, box in pairs]
    for _, box in stated:
        if box.problem and not is_said:
            raise OfaxError(box.problem)
    if len({box.is_share for _, box in stated}) > 1:
        raise OfaxError("some of its boxes are in pixels, and some in fractions. Use one form.")
    boxes: dict[str, list[list[float]]] = {}
    for phrase, box in sorted(stated):  # So that their order changes no fingerprint.
        boxes.setdefault(phrase, []).append(list(box.corners))
    in_shares = any(box.is_share for _, box in stated)
    return StatedEvidence(boxes, in_shares, not box_format and any(b.is_bare for _, b in stated))


def _field(entry: Mapping[Any, Any], names: Sequence[str]) -> Any:
    cells = {field_key(str(name)): plain_value(cell) for name, cell in entry.items()}
    return next((cells[name] for name in names if cells.get(name) is not None), None)


def _pairs(value: Any, cell: Any) -> Iterator[tuple[Any, Any]]:
    """Each box, after its phrase."""
    if isinstance(value, Mapping):
        phrases = _field(value, _PHRASE_FIELDS)
        boxes = _field(value, _BOX_FIELDS)
        if is_text(phrases):
            yield from _pairs([value], cell)
        elif isinstance(boxes, list) and _are_labels(phrases, len(boxes)):  # A hub's `objects`.
            yield from zip(phrases, boxes, strict=True)
        else:
            yield from ((phrase, box) for phrase, own in value.items() for box in _listed(own))
        return
    if not isinstance(value, list):
        raise _not_boxes(cell)
    for entry in value:
        if isinstance(entry, Mapping):
            own = _field(entry, _BOX_FIELDS)
            phrase = _field(entry, _PHRASE_FIELDS)
            yield from ((phrase, box) for box in _listed(entry if own is None else own))
        elif isinstance(entry, list) and len(entry) == 2 and is_text(entry[0]):  # Parquet's map.
            yield from ((entry[0], box) for box in _listed(entry[1]))
        else:
            raise _not_boxes(cell)


def _are_labels(values: Any, count: int) -> bool:
    is_one_each = isinstance(values, list) and len(values) == count
    return is_one_each and (all(map(is_text, values)) or {type(each) for each in values} == {int})


def _not_boxes(cell: Any) -> OfaxError:
    return OfaxError(
        f"the evidence is {cell!r:.80}. It must give boxes for phrases of the reason, like "
        f"{_EXAMPLE}. If the column holds something else, rename it."
    )


def _listed(boxes: Any) -> list[Any]:
    """Parquet gives every row every phrase, with None where it has no such box."""
    value = plain_value(boxes)
    if value is None:
        return []
    is_several = isinstance(value, list) and all(isinstance(each, list | Mapping) for each in value)
    return value if is_several else [value]


def _checked_phrase(phrase: Any) -> str:
    if not is_text(phrase) or not phrase.strip() or {"[", "]"} & set(phrase):
        raise OfaxError(
            f"a box has the phrase {phrase!r:.80}. It needs words of the reason, without square "
            f"brackets, as in {_EXAMPLE}."
        )
    return " ".join(plain(phrase).split())


def _read_box(box: Any, box_format: str | None) -> _Stated:
    if isinstance(box, Mapping):
        return _named_box({field_key(str(name)): cell for name, cell in box.items()}, box_format)
    values = _numbers(box)
    layout = BOX_FORMATS[box_format or "corners"]
    corners = _corners(values, layout)
    problem = None
    if not has_area(corners) or (layout.whole is None and max(values) <= 1):
        corners = (0, 0, 0, 0)
        problem = (
            f"the box {_spelt(values)} cannot be {box_format or 'corners in pixels'}. Correct it, "
            f"or say which form the boxes have, with --box-format: {FORMATS_IN_WORDS}."
        )
    return _Stated(corners, layout.whole is not None, is_bare=True, problem=problem)


def _named_box(fields: Mapping[str, Any], box_format: str | None) -> _Stated:
    """The names say what the numbers are, and only their scale may be left to the flag."""
    for numbers, spellings in _NAMED.items():
        for names in map(str.split, spellings):
            if fields.keys() >= set(names):
                values = _numbers([fields[name] for name in names])
                stated = BOX_FORMATS[box_format or "corners"]
                is_centre = stated.numbers == "centre" and names[0] == "x"
                whole = stated.whole or (1 if max(values) <= 1 else None)
                corners = _corners(values, Layout("centre" if is_centre else numbers, whole))
                flat = f"the box {_spelt(values)} has no area. Correct it."
                return _Stated(
                    corners, whole is not None, problem=None if has_area(corners) else flat
                )
    raise OfaxError(
        f"a box has the fields {', '.join(fields):.200}. Name them x1, y1, x2 and y2, or x, y, "
        "width and height."
    )


def _numbers(box: Any) -> list[float]:
    """Pascal VOC's XML gives them as texts."""
    values = plain_value(box)
    if isinstance(values, list):
        values = [parse_written(each) if isinstance(each, str) else each for each in values]
        if len(values) == 4 and all(is_number(each) and abs(each) < 1e9 for each in values):
            return list(map(float, values))
    raise OfaxError(f"a box is {box!r:.80}. It must be four numbers, as in {_EXAMPLE}.")


def _corners(values: Sequence[float], layout: Layout) -> Box:
    a, b, c, d = (value / (layout.whole or 1) for value in values)
    if layout.numbers == "corners":
        return a, b, c, d
    if layout.numbers == "size":
        return a, b, a + c, b + d
    return a - c / 2, b - d / 2, a + c / 2, b + d / 2


def has_area(box: Sequence[float]) -> bool:
    x1, y1, x2, y2 = box
    return x1 < x2 and y1 < y2
