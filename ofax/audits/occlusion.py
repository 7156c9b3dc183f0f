"""Which parts of a picture a model's own answer, and its own explanation, depend on.

It gives no finding. The explanation is scored after the answer, which can stand in for the picture,
so even a sound model's two maps need not agree.
"""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ofax.audits.trials import Figure, Trial, average
from ofax.common.console import progress
from ofax.common.images import data_url, decode_image, encode_image
from ofax.predict.local import LocalModel
from ofax.records import Example, Prediction, Target
from ofax.tasks import get_task

GRID = 4
GREY = (128, 128, 128)
MATTERS, FULL_RED = 0.1, 2.0
"""Drops in log-probability. Under the first a map is all noise, and the second tops the scale."""

Map = NDArray[np.float64]  # [GRID²], row by row


def importance(local: LocalModel, example: Example, said: Prediction) -> tuple[Map, Map]:
    """How far covering each cell lowers the log-probability of answer and of explanation."""
    image, task, variants = decode_image(example.image), get_task(example.task), [example]
    for row, column in itertools.product(range(GRID), repeat=2):
        covered = image.copy()
        corners = (column, row, column + 1, row + 1)
        left, top, right, bottom = (
            n * side // GRID for n, side in zip(corners, image.size * 2, strict=True)
        )
        covered.paste(GREY, (left, top, right, bottom))
        pictures = (encode_image(covered), *example.pictures[1:])
        variants.append(dataclasses.replace(example, pictures=pictures))
    form = local.traits.reply_format
    answer = form.read(said.text).answer
    target = Target(answer, said.explanation)
    scores = local.log_probabilities([task.prompt(variant, target) for variant in variants])
    # Alone, the answer is followed by the end token; in the whole, by "because".
    length = len(local.log_probabilities([task.prompt(example, Target(answer, ""))])[0]) - 1
    if not form.answer_leads:  # The reply ends with "the answer is ANSWER", and the end token.
        scores = [tokens[-length - 1 : -1] + tokens[: -length - 1] for tokens in scores]
    parts = np.array([[sum(tokens[:length]), sum(tokens[length:])] for tokens in scores])
    drops = parts[0] - parts[1:]
    return drops[:, 0], drops[:, 1]


def _agreement(first: Map, second: Map) -> float:
    from scipy.stats import spearmanr

    telling = all(drops.max() >= MATTERS and np.ptp(drops) for drops in (first, second))
    return float(spearmanr(first, second).statistic) if telling else np.nan


def regions(
    local: LocalModel | None, trials: Sequence[Trial], count: int
) -> tuple[dict[str, Figure], list[tuple[Trial, Map, Map]]]:
    """How far an example's two maps agree, beside other examples' maps. And the maps."""
    explained = [trial for trial in trials if trial.said.explanation][:count]
    maps = [
        (trial, *importance(local, trial.example, trial.said))
        for trial in progress("covering", iterable=explained, leave=False)
        if local
    ]
    known, shared, chance = [], [], []
    for trial, for_answer, for_explanation in maps:
        others = (m for other, _, m in maps if other.example.image != trial.example.image)
        across = [_agreement(for_answer, other) for other in others]
        if not (np.isnan(own := _agreement(for_answer, for_explanation)) or np.isnan(across).all()):
            known.append(trial)
            shared.append(own)
            chance.append(np.nanmean(across))
    values = {"shared": shared, "by_chance": chance, "above_chance": np.subtract(shared, chance)}
    return {f"regions_{n}": average(known, v, len(trials)) for n, v in values.items()}, maps


def heat_map(example: Example, drops: Map) -> str:
    """A data URL of the picture in grey, reddened where the drop is large. All share one scale."""
    image = decode_image(example.image).convert("L").convert("RGB")
    heat = (200 * (drops / FULL_RED).clip(0, 1)).reshape(GRID, GRID).astype(np.uint8)
    mask = Image.fromarray(heat).resize(image.size, Image.Resampling.NEAREST)
    return data_url(Image.composite(Image.new("RGB", image.size, "red"), image, mask), 400)
