"""Boxes on a scale that does not depend on the image's size."""

from ofax.records import Example


def scaled_boxes(example: Example, image_size: tuple[int, int], top: int) -> dict[str, list[int]]:
    """Each named box's four coordinates, as whole numbers from 0 to `top`."""
    sides = (example.canvas or image_size) * 2
    return {
        name: [min(max(round(top * x / side), 0), top) for x, side in zip(box, sides, strict=True)]
        for name, box in example.boxes.items()
    }
