"""Drawn tasks whose answer lies in the second picture, in the context, or in no picture."""

import io
import random

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow")


def drawn(colour, rng):
    image, file = Image.new("RGB", (32, 32), (rng.randrange(20, 90),) * 3), io.BytesIO()
    left, top = rng.randrange(8), rng.randrange(8)
    ImageDraw.Draw(image).rectangle((left, top, left + 22, top + 22), colour)
    image.putpixel((31, 31), tuple(rng.randrange(256) for _ in range(3)))
    image.save(file, "PNG")
    return file.getvalue()


def rows(kind, count, seed=0):
    rng = random.Random(f"{kind}/{seed}")
    for number in range(count):
        other, answer = rng.choice(COLOURS), rng.choice(COLOURS)
        row = {"id": f"{kind}{number}", "answer": answer, "explanation": f"it is {answer}"}
        if kind == "second":
            yield row | {
                "image": [drawn(other, rng), drawn(answer, rng)],
                "question": "What is after?",
            }
        else:
            picture = drawn(other, rng) if kind == "context" else None
            context = f"box {number} is {answer}."
            yield row | {"image": picture, "context": context, "question": "What is in the box?"}


def mixed(count):
    return [row for kind in ("second", "context", "none") for row in rows(kind, count)]


HOW = {"column": {"context": "context"}, "optional_pictures": True}
