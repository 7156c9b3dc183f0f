"""Takes the boxes out of a reply, whether or not ofax taught the model to write them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ofax.records import MAX_BOXES, Size, rescaled
from ofax.replies import FORMATS
from ofax.replies.boxes import (
    MARK,
    NOTHING,
    PLAIN,
    REFERENCES,
    THOUSANDTHS,
    BoxForm,
    Scale,
    Written,
)

_MARK = re.compile(r"(?i)(?:[;\n]|(?<=\.) ) ?\**boxes\**:\**")
_NO_BOXES = re.compile(rf"(?i)\W*(?:json\W*)?(?:{NOTHING}\b|\[\s*\])")
_BEFORE_A_LIST = re.compile(r"[\s;]*(?:```\w*)?\s*\[?\s*$")
_AFTER_A_LIST = re.compile(r"\s*\]?\s*(?:```)?")
_UNNAMED = "evidence"
_NAMING_WORDS = 3
_SLACK = 0.02
"""Of a side. A box that juts out by more is on another scale, and trimming would hide that."""


class Pointed(NamedTuple):
    text: str
    boxes: list[tuple[str, list[float]]]
    """Each after its phrase, in the form's own numbers."""

    def in_pixels(self, scale: Scale, size: Size) -> tuple[dict[str, list[list[float]]], int]:
        """Also gives the number of broken boxes, which are left out."""
        whole = [(phrase, box) for phrase, box in self.boxes if _is_whole(box, scale)][:MAX_BOXES]
        steps: dict[str, list[list[float]]] = {}
        for phrase, box in whole:
            trimmed = [min(max(x, 0), side) for x, side in zip(box, scale * 2, strict=True)]
            steps.setdefault(phrase, []).append(trimmed)
        evidence = {
            phrase: [[round(x, 1) for x in box] for box in own]
            for phrase, own in rescaled(steps, scale, size).items()
        }
        return evidence, len(self.boxes) - len(whole)


def _is_whole(box: Sequence[float], scale: Scale) -> bool:
    return len(box) == 4 and all(
        -_SLACK * side <= start < min(end, side) and 0 < end <= (1 + _SLACK) * side + 0.5
        for start, end, side in zip(box[:2], box[2:], scale, strict=True)
    )


def take_boxes(reply: str, form: BoxForm) -> Pointed:
    mark = _MARK.search(reply)
    if not mark:
        return _from_sentences(reply, form)
    before = reply[: mark.start()]
    after = reply[mark.end() :]
    written = list(form.find(after))
    rest = _where_words_go_on().search(after, written[-1].end if written else _first_word(after))
    listed = list(
        zip(_listed_phrases(after, written), (each.values for each in written), strict=True)
    )
    within = _from_sentences(before, form) if not listed else Pointed(before, [])
    text = within.text.rstrip() + (after[rest.start() :] if rest else "")
    boxes = within.boxes + listed
    is_unreadable = not boxes and not _NO_BOXES.match(after)
    return Pointed(text.strip(), [(_UNNAMED, [])] if is_unreadable else boxes)


def without_boxes(text: str, *, has_plain_lists: bool) -> str:
    """For a system of unknown form. Four bare numbers may be part of a reason."""
    forms: list[BoxForm] = [REFERENCES, THOUSANDTHS]
    forms += [PLAIN] if has_plain_lists or _MARK.search(text) else []
    found = (form for form in forms if any(len(each.values) == 4 for each in form.find(text)))
    form = next(found, PLAIN if text.rstrip().endswith(f"{MARK} {NOTHING}") else None)
    return take_boxes(text, form).text if form else text


def _first_word(text: str) -> int:
    return len(text) - len(text.lstrip())


def _where_words_go_on() -> re.Pattern[str]:
    """After the boxes: at a link to the answer, or at a new line of words."""
    links = (re.escape(each.link) for each in FORMATS.values() if not each.answer_leads)
    return re.compile(rf"(?i)(?:, ?)?(?:\bso )?\b(?:{'|'.join(links)})\b|\n(?=[a-z*<])")


def _listed_phrases(text: str, written: Sequence[Written]) -> list[str]:
    """In a list, a box with no words before it has the phrase of the last one."""
    phrases = []
    phrase = _UNNAMED
    place = 0
    for each in written:
        words = text[place : each.start] if each.phrase is None else each.phrase
        phrase = " ".join(re.sub(r"^[\s,;\[\]]+|[\s\[]+$", "", words).split()) or phrase
        phrases.append(phrase)
        place = each.end
    return phrases


def _from_sentences(reply: str, form: BoxForm) -> Pointed:
    """A model that was not taught may put its boxes anywhere."""
    text = ""
    boxes = []
    place = 0
    for each in form.find(reply):
        if each.start >= place:
            between = reply[place : each.start]
            if each.phrase is None and not (text + between).strip():
                continue  # It is the answer.
            if each.kept:
                text += between + each.kept
            elif between.strip(" \n,"):
                text += between[:-40] + _BEFORE_A_LIST.sub("", between[-40:], count=1)
            closing = _AFTER_A_LIST.match(reply, each.end)
            place = closing.end() if closing and closing[0].strip() else each.end
        phrase = each.phrase or " ".join(text[-200:].split()[-_NAMING_WORDS:]).strip(".,:;")
        boxes.append((phrase or _UNNAMED, each.values))
    return Pointed((text + reply[place:]).strip(), boxes)
