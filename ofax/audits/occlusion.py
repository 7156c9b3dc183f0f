"""Which parts of a picture a model's own answer, and its own explanation, depend on."""

import base64
import dataclasses
import io
import itertools

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ofax.common.images import decode_image, encode_image
from ofax.predict import Predictor
from ofax.records import Example, Prediction, Target
from ofax.tasks import get_task
from ofax.tasks.base import BECAUSE

GRID = 4
GREY = (128, 128, 128)

Map = NDArray[np.float64]  # [GRID²], row by row


def importance(predictor: Predictor, example: Example, said: Prediction) -> tuple[Map, Map]:
    """How far covering each cell lowers the log-probability of answer and of explanation."""
    image, task, variants = decode_image(example.image), get_task(example.task), [example]
    for row, column in itertools.product(range(GRID), repeat=2):
        covered = image.copy()
        corners = (column, row, column + 1, row + 1)
        left, top, right, bottom = (
            n * side // GRID for n, side in zip(corners, image.size * 2, strict=True)
        )
        covered.paste(GREY, (left, top, right, bottom))
        variants.append(dataclasses.replace(example, image=encode_image(covered)))
    answer = BECAUSE.split(said.text, 1)[0].strip()
    scores = predictor.log_probabilities(
        [task.prompt(e, Target(answer, said.explanation)) for e in variants]
    )
    # Alone, the answer is followed by the end token; in the whole, by "because".
    length = len(predictor.log_probabilities([task.prompt(example, Target(answer, ""))])[0]) - 1
    parts = np.array([[sum(tokens[:length]), sum(tokens[length:])] for tokens in scores])
    drops = parts[0] - parts[1:]
    return drops[:, 0], drops[:, 1]


def heat_map(example: Example, drops: Map) -> str:
    """A data URL of the picture in grey, reddened where the drop is large."""
    image = decode_image(example.image).convert("L").convert("RGB")
    image = image.resize((240, max(1, 240 * image.height // image.width)))
    heat = 190 * drops.clip(0) / max(drops.max(), 1e-9)
    mask = Image.fromarray(heat.reshape(GRID, GRID).astype(np.uint8)).resize(
        image.size, Image.Resampling.NEAREST
    )
    buffer = io.BytesIO()
    Image.composite(Image.new("RGB", image.size, "red"), image, mask).save(buffer, "WEBP")
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
