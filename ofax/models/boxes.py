"""Boxes on a scale that does not depend on the image's size."""

import re

from PIL import Image

from ofax.common.images import decode_image, side_by_side
from ofax.records import Example, Prompt, mentions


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


def as_shown(example: Example) -> tuple[Image.Image | None, dict[str, list[int]]]:
    """A row's pictures as one, for a page, and its boxes in thousandths of that."""
    if not example.image:
        return None, {}
    first = decode_image(example.image)
    boxes = scaled_boxes(example, first.size, 1000)
    if len(example.pictures) == 1:
        return first, boxes
    image, share = side_by_side(example.pictures, min(max(first.height, 240), 800))
    return image, {
        name: [round(x1 * share), y1, round(x2 * share), y2]
        for name, (x1, y1, x2, y2) in boxes.items()
    }
