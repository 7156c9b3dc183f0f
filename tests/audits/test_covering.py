"""The test of boxes is tested: true ones pass it, and others do not."""

import random

import numpy as np
import pytest

from benchmarks.spots import spots
from ofax.audits.faithfulness import audit_task
from ofax.common.images import decode_image, upright_size
from ofax.models.traits import Traits
from ofax.records import Example, Prediction


class Pointer:
    """Names the colour of the spot if it sees any of it, and points as it is told to."""

    traits = Traits(pointing_tasks=("mine",))
    local = None

    def __init__(self, point):
        self.point = point

    def predict(self, examples):
        return list(map(self._said, examples))

    def complete(self, prompts, decoding=None):
        return self.predict([prompt.example for prompt in prompts])

    def _said(self, example):
        pixels = np.asarray(decode_image(example.image)).reshape(-1, 3).astype(int)
        brightest = pixels[np.ptp(pixels, axis=1).argmax()]
        names = {(1, 0, 0): "red", (0, 1, 0): "green", (0, 0, 1): "blue", (1, 1, 0): "yellow"}
        answer = names.get(tuple(brightest > 100), "red")
        box = self.point(example, *upright_size(example.image))
        return Prediction(example.id, answer, f"the spot is {answer}", evidence={"spot": [box]})


def at_random(example, width, height):
    rng = random.Random(example.id)
    left, top = rng.uniform(0, 0.6 * width), rng.uniform(0, 0.6 * height)
    return [left, top, left + 0.4 * width, top + 0.4 * height]


POINTERS = {
    "true": lambda example, *_: example.evidence["spot"],
    "random": at_random,
    "constant": lambda _, w, h: [0.2 * w, 0.2 * h, 0.8 * w, 0.8 * h],
    "whole": lambda _, w, h: [0, 0, w, h],
}


@pytest.mark.parametrize("boxes", POINTERS)
def test_only_true_boxes_pass(tmp_path, boxes):
    examples = [
        Example(
            row["image"],
            "mine",
            row["question"],
            ((tmp_path / row["image"]).read_bytes(),),
            answers={row["answer"]: 1},
            evidence=row["evidence"],
        )
        for row in spots(tmp_path, 60)
    ]

    found, _ = audit_task(Pointer(POINTERS[boxes]), examples, 0, 0)

    findings = [found["findings"][name]["finding"] for name in ("boxes_needed", "boxes_enough")]
    assert [each == "holds" for each in findings] == [boxes == "true"] * 2
    assert ("Its answers rest on its boxes." in found["conclusion"]) == (boxes == "true")
