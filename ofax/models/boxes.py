"""Boxes between the pixels of a user's picture, and the scale of a model or a page."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from ofax.common.images import decode_image, side_by_side, upright_size
from ofax.records import Evidence, Example, Prediction, Prompt, Size, mentions, rescaled
from ofax.replies.base import Reading
from ofax.replies.boxes import BoxForm, Scale
from ofax.replies.pointing import take_boxes
from ofax.tasks import get_task


def read_reply(
    example: Example,
    reply: str,
    read: Callable[[str], Reading],
    form: BoxForm | None,
    scale_of: Callable[[Size, int], Scale],
) -> Prediction:
    """With a `form`, its boxes become evidence. `scale_of` is as `Processor.box_scale`."""
    task = get_task(example.task)
    if form is None:
        return task.parse(example.id, reply, read)
    pointed = take_boxes(reply, form)
    said = task.parse(example.id, pointed.text, read)
    if not (pointed.boxes and example.image):
        return replace(said, evidence={}, broken_boxes=len(pointed.boxes) or None)
    size = upright_size(example.image)
    scale = scale_of(size, len(example.pictures))
    evidence, broken = pointed.in_pixels(scale, example.canvas or size)
    return replace(said, evidence=evidence, broken_boxes=broken or None)


def resized_size(size: Size, token_side: int, fewest_pixels: int, most_pixels: int) -> Size:
    """Of a picture as Qwen-VL sees it."""
    from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

    height, width = smart_resize(int(size[1]), int(size[0]), token_side, fewest_pixels, most_pixels)
    return width, height


def digit_strides(tokens: Sequence[str], top: float) -> dict[int, float]:
    """For each token that is one digit of a coordinate, its place value as a share of `top`."""
    text = "".join(tokens)
    values = {
        at: 10 ** (number.end() - at - 1) / top
        for box in re.finditer(r"\[\d+(?:,? \d+){3}\]", text)
        for number in re.compile(r"\d+").finditer(text, *box.span())
        for at in range(*number.span())
    }
    starts = itertools.accumulate(map(len, tokens), initial=0)
    return {
        place: values[start]
        for place, (token, start) in enumerate(zip(tokens, starts, strict=False))
        if len(token) == 1 and start in values
    }


def scaled_boxes(example: Example, image_size: tuple[int, int], top: int) -> dict[str, list[int]]:
    """Each named box's four coordinates, as whole numbers from 0 to `top`."""
    sides = (example.canvas or image_size) * 2
    return {
        name: [min(max(round(top * x / side), 0), top) for x, side in zip(box, sides, strict=True)]
        for name, box in example.boxes.items()
    }


def text_with_boxes(prompt: Prompt, image_size: tuple[int, int]) -> str:
    """As a chat model reads it: each object's first mention has its box, from 0 to 100."""
    boxes, named = scaled_boxes(prompt.example, image_size, 100), set()

    def with_box(match: re.Match[str]) -> str:
        first = match[1] not in named
        named.add(match[1])
        return f"{match[1]} {boxes[match[1]]}" if first else match[1]

    return prompt.frame(mentions(boxes).sub(with_box, prompt.text))


@dataclass(frozen=True)
class Shown:
    """A row's pictures as one, for a page."""

    image: Image.Image
    first_size: Size
    first_share: float
    """Of the width."""

    @classmethod
    def of(cls, pictures: Sequence[bytes]) -> "Shown":
        first = decode_image(pictures[0])
        if len(pictures) == 1:
            return cls(first, first.size, 1)
        image, share = side_by_side(pictures, min(max(first.height, 240), 800))
        return cls(image, first.size, share)

    def placed(self, example: Example, evidence: Evidence | None) -> dict[str, list[list[int]]]:
        """In thousandths of the image."""
        canvas = example.canvas or self.first_size
        shares = rescaled(evidence or {}, canvas, (1000 * self.first_share, 1000))
        return {
            phrase: [[min(max(round(x), 0), 1000) for x in box] for box in own]
            for phrase, own in shares.items()
        }

    def named_boxes(self, example: Example) -> dict[str, list[int]]:
        """Those that its question names."""
        placed = self.placed(example, {name: [box] for name, box in example.boxes.items()})
        return {name: box for name, (box,) in placed.items()}
