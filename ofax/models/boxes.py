"""Boxes on a scale that does not depend on the image's size."""

from PIL import Image

from ofax.common.images import decode_image, side_by_side
from ofax.records import Example


def scaled_boxes(example: Example, image_size: tuple[int, int], top: int) -> dict[str, list[int]]:
    """Each named box's four coordinates, as whole numbers from 0 to `top`."""
    sides = (example.canvas or image_size) * 2
    return {
        name: [min(max(round(top * x / side), 0), top) for x, side in zip(box, sides, strict=True)]
        for name, box in example.boxes.items()
    }


def as_shown(example: Example) -> tuple[Image.Image | None, dict[str, list[int]]]:
    """A row's pictures as one, for a page, and its boxes in thousandths of that."""
    if not example.image:
        return None, {}
    first = decode_image(example.image)
    boxes = scaled_boxes(example, first.size, 1000)
    if not example.more_images:
        return first, boxes
    image, share = side_by_side(example.pictures, min(max(first.height, 240), 800))
    return image, {
        name: [round(x1 * share), y1, round(x2 * share), y2]
        for name, (x1, y1, x2, y2) in boxes.items()
    }
