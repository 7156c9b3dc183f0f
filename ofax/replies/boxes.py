"""How each family of models writes boxes. They follow the reason, so its text stays as it is:

    left because the purple cell lies in the left half; boxes: purple cell [10 65 44 99]

A form counts from 0 to its `Scale`, which stands for the whole picture.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ofax.records import Evidence, Size, rescaled

MARK = "; boxes:"
NOTHING = "none"
UNKNOWN = "..."
"""It holds the place of boxes that nobody has drawn, and is not learnt."""

Scale = Size
Steps = Mapping[str, Sequence[Sequence[int]]]
"""Evidence in a form's whole numbers."""

_NUMBER = re.compile(r"-?\d{1,6}(?:\.\d{1,20})?")
_TEXT = r'"(?:[^"\\\n]|\\.){0,1000}"'
_LIST = r"\[[-\d.,\s]{0,200}(?:\]|$)"


class Written(NamedTuple):
    """A box as it stands in a reply. It may be broken."""

    start: int
    end: int
    phrase: str | None
    """None if the words before it name it."""
    values: list[float]
    kept: str = ""
    """What stays in its place, where it stands within a sentence."""


def _values(text: str) -> list[float]:
    """One that was cut off may lack only the last digit."""
    return list(map(float, _NUMBER.findall(text))) if text.endswith(("]", ">")) else []


class BoxForm(ABC):
    name: str
    top: int | None
    """The number for a picture's far edge. None if the model's processor decides it."""
    scale_in_words: str
    tokens: tuple[str, ...] = ()
    """Special ones that belong to it."""

    @abstractmethod
    def spell(self, steps: Steps) -> str: ...

    @abstractmethod
    def find(self, text: str) -> Iterator[Written]: ...

    def write(self, evidence: Evidence, canvas: Size, scale: Scale) -> str:
        steps = {
            phrase: [_rounded(box, scale) for box in own]
            for phrase, own in rescaled(evidence, canvas, scale).items()
        }
        return self.spell(steps) if steps else NOTHING

    @property
    def request(self) -> str:
        """For a model that was not taught to point."""
        sample = self.spell({"PHRASE": [[10, 20, 30, 40]]})
        return (
            f'Then write "{MARK}" and a box for each thing in the picture that your reason rests '
            f'on, as in {sample}, or else "{NOTHING}". {self.scale_in_words}'
        )


def _rounded(box: Sequence[float], scale: Scale) -> list[int]:
    """A thin box keeps a width of one step."""
    lasts = [round(side) for side in scale]
    starts = [min(max(round(x), 0), last - 1) for x, last in zip(box[:2], lasts, strict=True)]
    spans = zip(starts, box[2:], lasts, strict=True)
    return starts + [min(max(round(x), start + 1), last) for start, x, last in spans]


def _corners_up_to(top: int | str) -> str:
    return f"A box is its left, top, right and bottom, from 0 to {top}."


@dataclass(frozen=True)
class Plain(BoxForm):
    """For a family that has no form of its own. Each digit is a token, so all are as long."""

    name: str
    top: int

    @property
    def scale_in_words(self) -> str:  # type: ignore[override]
        return _corners_up_to(self.top)

    def spell(self, steps: Steps) -> str:
        def spelt(box: Sequence[int]) -> str:
            return f"[{' '.join(str(x).zfill(len(str(self.top))) for x in box)}]"

        return ", ".join(" ".join([phrase, *map(spelt, own)]) for phrase, own in steps.items())

    def find(self, text: str) -> Iterator[Written]:
        for found in re.finditer(_LIST, text):
            yield Written(*found.span(), None, _values(found[0]))


@dataclass(frozen=True)
class Objects(BoxForm):
    """JSON, as Qwen and Gemma write it. The key says which side comes first."""

    name: str
    top: int | None
    key: str

    @property
    def scale_in_words(self) -> str:  # type: ignore[override]
        if self.top is None:
            return _corners_up_to("the size in pixels at which the model sees the picture")
        if self.key == "box_2d":
            return f"A box is its top, left, bottom and right, from 0 to {self.top}."
        return _corners_up_to(self.top)

    def spell(self, steps: Steps) -> str:
        objects = [
            {self.key: _in_order_of(self.key, box), "label": phrase}
            for phrase, own in steps.items()
            for box in own
        ]
        return json.dumps(objects, ensure_ascii=False)

    def find(self, text: str) -> Iterator[Written]:
        for found in re.finditer(rf'\{{(?:{_TEXT}|[^{{}}"]){{0,400}}(?:\}}|"[^"]*$|$)?', text):
            box = re.search(rf'"(b?box(?:_2d)?)"\s*:\s*({_LIST})?', found[0])
            if box is None:
                continue
            label = re.search(rf'"label"\s*:\s*({_TEXT})', found[0])
            phrase = ""
            with suppress(ValueError):
                phrase = json.loads(label[1]).encode(errors="replace").decode() if label else ""
            yield Written(*found.span(), phrase, _in_order_of(box[1], _values(box[2] or "")))


def _in_order_of(key: str, box: Sequence[float]) -> list[float]:
    """It is its own reverse."""
    is_turned = key == "box_2d" and len(box) == 4
    return [box[1], box[0], box[3], box[2]] if is_turned else list(box)


class References(BoxForm):
    """InternVL's."""

    name = "internvl"
    top = 1000
    scale_in_words = _corners_up_to(top)
    tokens = ("<ref>", "</ref>", "<box>", "</box>")

    def spell(self, steps: Steps) -> str:
        return " ".join(
            f"<ref>{phrase}</ref><box>{json.dumps(own)}</box>" for phrase, own in steps.items()
        )

    def find(self, text: str) -> Iterator[Written]:
        named = r"<ref>((?:(?!</?ref>).){0,1000})(?:</ref>\s*(?:<box>)?([^<]*)(?:</box>)?|$)"
        for found in re.finditer(named, text):
            for box in re.findall(_LIST, found[2] or "") or [""]:
                yield Written(*found.span(), found[1], _values(box), kept=found[1])


class Bins(BoxForm):
    """OFA's location tokens."""

    name = "ofa"
    top = None
    scale_in_words = (
        "A box is its left, top, right and bottom, where 999 is 512 pixels of the square that OFA "
        "sees, or all of a larger one."
    )

    def spell(self, steps: Steps) -> str:
        return ", ".join(
            " ".join([phrase, "".join(f"<bin_{x}>" for box in own for x in box)])
            for phrase, own in steps.items()
        )

    def find(self, text: str) -> Iterator[Written]:
        for found in re.finditer(r"(?:<bin_\d{1,3}>){1,4}", text):
            yield Written(*found.span(), None, _values(found[0]))


PLAIN = Plain("percent", 99)
THOUSANDTHS = Objects("qwen3", 1000, "bbox_2d")
RESIZED_PIXELS = Objects("qwen2.5", None, "bbox_2d")
ROWS_FIRST = Objects("gemma4", 1000, "box_2d")
REFERENCES = References()
LOCATION_TOKENS = Bins()
BOX_FORMS: dict[str, BoxForm] = {
    form.name: form
    for form in (PLAIN, THOUSANDTHS, RESIZED_PIXELS, ROWS_FIRST, REFERENCES, LOCATION_TOKENS)
}

_FAMILIES = {
    r"qwen.?2.5": RESIZED_PIXELS,
    r"internvl": REFERENCES,
    r"qwen": THOUSANDTHS,
    r"gemma.?4|gemini": ROWS_FIRST,
}


def form_of_family(name: str, otherwise: BoxForm) -> BoxForm:
    """By transformers' model type, or by a hosted model's name."""
    known = (form for family, form in _FAMILIES.items() if re.search(family, name, re.IGNORECASE))
    return next(known, otherwise)
