"""Drawn pictures that are not square, with a box for each reason."""

import random
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

_COLOURS = ("red", "green", "blue", "yellow")
_SIZES = ((160, 96), (96, 144), (200, 120), (120, 90))


def spots(folder: Path, count: int = 1000, seed: int = 0) -> list[dict[str, Any]]:
    """Each picture has a spot of a quarter to a half of its shorter side, on a grey ground."""
    rng = random.Random(seed)
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number in range(count):
        size = rng.choice(_SIZES)
        side = round(min(size) * rng.uniform(0.25, 0.5))
        left, top = (rng.randrange(length - side) for length in size)
        colour = rng.choice(_COLOURS)
        image = Image.new("RGB", size, (rng.randrange(20, 80),) * 3)
        ImageDraw.Draw(image).ellipse((left, top, left + side - 1, top + side - 1), colour)
        image.save(folder / f"{number}.png")
        rows.append(
            {
                "image": f"{number}.png",
                "question": "What colour is the spot?",
                "answer": colour,
                "explanation": f"the spot is {colour}",
                "evidence": {"spot": [left, top, left + side, top + side]},
            }
        )
    return rows
