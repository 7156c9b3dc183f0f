"""Shifted and scaled copies of a picture, from which a model learns where boxes lie.

With few pictures, a model learns each one's boxes by heart. The same picture in another place
makes it look. But "left" may no longer be true there, so a copy teaches only its boxes.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from PIL import Image, ImageStat

from ofax.common.images import as_jpeg, decode_image, large_in_turn, upright_size
from ofax.records import Box, Evidence, Example, Size, boxes_in, rescaled

_SMALLEST, _LARGEST = 0.85, 1.15
_FARTHEST = 1 / 3
"""By which the middle of a picture moves, as a share of its side."""


class Turn(NamedTuple):
    """What one draw of a row shows and teaches."""

    copy: int | None
    """None for the picture itself."""
    words_weight: float

    @classmethod
    def of(cls, epoch: int, picture: int, copies: int) -> Self:
        """After the first epoch, every other draw is of a copy. The draws between them count
        twice, or the answers of rows with boxes would weigh less than those of the others.
        """
        if epoch == 0:
            return cls(None, 1)
        pairs, is_copy = divmod(epoch + picture, 2)
        return cls(pairs % copies, 0) if is_copy else cls(None, 2)


def extent_of(rows: Iterable[Example]) -> Box | None:
    """Around all boxes of these rows, in shares of their picture. None if none points at any."""
    shares: list[Sequence[float]] = []
    points = False
    for row in rows:
        shown = boxes_in(row.evidence) + boxes_in(row.model_evidence)
        points = points or bool(shown)
        if row.image:
            size = row.canvas or upright_size(row.image)
            shares += boxes_in(rescaled({"": [*shown, *row.boxes.values()]}, size, (1, 1)))
    if not (points and shares):
        return None
    lefts, tops, rights, bottoms = zip(*shares, strict=True)
    return max(min(lefts), 0), max(min(tops), 0), min(max(rights), 1), min(max(bottoms), 1)


class Move(NamedTuple):
    """Scales a picture from its top left corner, and then shifts it by shares of its sides."""

    scale: float
    right: float
    down: float

    @classmethod
    def keeping(cls, extent: Box, key: str) -> Self:
        """A random one, by which nothing within `extent` leaves the picture."""
        chance = random.Random(key)
        left, top, right, bottom = extent
        scale = min(chance.uniform(_SMALLEST, _LARGEST), 1 / max(right - left, bottom - top))
        centred = (1 - scale) / 2

        def shift(start: float, end: float) -> float:
            least = max(-scale * start, centred - _FARTHEST)
            most = min(1 - scale * end, centred + _FARTHEST)
            return chance.uniform(least, most)

        return cls(scale, shift(left, right), shift(top, bottom))

    def __call__(self, example: Example) -> Example:
        size = example.canvas or upright_size(example.image)
        return replace(
            example,
            pictures=(self._picture(example.image), *example.pictures[1:]),
            boxes={name: self._box(box, size) for name, box in example.boxes.items()},
            evidence=self._evidence(example.evidence, size),
            model_evidence=self._evidence(example.model_evidence, size),
        )

    def _box(self, box: Sequence[float], size: Size) -> Box:
        left, top, right, bottom = (self.scale * edge for edge in box)
        across, down = self.right * size[0], self.down * size[1]
        return left + across, top + down, right + across, bottom + down

    def _evidence(self, evidence: Evidence | None, size: Size) -> Evidence | None:
        if evidence is None:
            return None
        return {phrase: [self._box(box, size) for box in own] for phrase, own in evidence.items()}

    def _picture(self, data: bytes) -> bytes:
        """What comes into view has the picture's mean colour."""
        with large_in_turn(data):
            image = decode_image(data)
            left, top, right, bottom = map(round, self._box((0, 0, *image.size), image.size))
            colour = tuple(map(round, ImageStat.Stat(image).mean))
            moved = Image.new("RGB", image.size, colour)
            moved.paste(image.resize((max(right - left, 1), max(bottom - top, 1))), (left, top))
            return as_jpeg(moved)
