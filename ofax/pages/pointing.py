"""A picture and a reply, with each box in the colour of its phrase."""

import itertools
import re
from dataclasses import dataclass

from ofax.common.images import data_url, decode_image, large_in_turn
from ofax.pages import COLOURS, render_fragment
from ofax.records import Evidence, Size, rescaled

_SIDE = 640


@dataclass(frozen=True)
class Outline:
    """In percent of the picture."""

    phrase: str
    colour: str
    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Figure:
    picture: str
    boxes: list[Outline]
    words: list[tuple[str, str | None]]
    """The reply in pieces, of which the phrases have a colour."""


def figure_of(picture: bytes, reply: str, evidence: Evidence, canvas: Size | None = None) -> Figure:
    with large_in_turn(picture):
        image = decode_image(picture)
        address = data_url(image, _SIDE, quality=75)
    colours = dict(zip(evidence, itertools.cycle(COLOURS)))
    boxes = [
        Outline(phrase, colours[phrase], *(round(x, 2) for x in (x1, y1, x2 - x1, y2 - y1)))
        for phrase, own in rescaled(evidence, canvas or image.size, (100, 100)).items()
        for x1, y1, x2, y2 in own
    ]
    return Figure(address, boxes, _coloured(reply, colours))


def _coloured(reply: str, colours: dict[str, str]) -> list[tuple[str, str | None]]:
    """A phrase that the reply lacks follows it, so that every colour is explained."""
    by_words = {phrase.lower(): colour for phrase, colour in colours.items()}
    longest_first = "|".join(map(re.escape, sorted(colours, key=len, reverse=True))) or "(?!)"
    pieces = re.split(f"({longest_first})", " ".join(reply.split()), flags=re.IGNORECASE)
    words = [(piece, by_words.get(piece.lower())) for piece in pieces]
    shown = {piece.lower() for piece in pieces}
    for phrase in (phrase for phrase in colours if phrase.lower() not in shown):
        words += [(" ", None), (phrase, colours[phrase])]
    return words


def in_a_notebook(picture: bytes, reply: str, evidence: Evidence) -> str:
    return render_fragment("figure", figure=figure_of(picture, reply, evidence))
