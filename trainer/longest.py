"""Finds the training rows that need the most memory."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from datasets_wds.dataset import ShardDataset
from datasets_wds.sampler import Draw
from datasets_wds.stream import without_images
from ofax.records import Example, mentions
from ofax.tasks import get_task

_SECONDS = 90
_BOX_WORDS = 8


@dataclass(frozen=True)
class Longest:
    prompt: Draw
    target: Draw
    rows_seen: int

    def step(self, size: int, ranks: int) -> list[Draw]:
        """A step in which each rank has a micro-batch of the longest prompt and longest targets."""
        return [self.prompt] * ranks + [self.target] * (size - ranks)


def find_longest(datasets: Mapping[str, ShardDataset]) -> Longest:
    """By words. A store that is slow to read is given up on after a while."""
    prompt = target = (-1, Draw("", 0, 0))
    seen = 0
    for name, dataset in datasets.items():
        task, left_out = get_task(name), set(dataset.left_out.tolist())
        deadline = time.monotonic() + _SECONDS / len(datasets)
        kept = (e for place, e in enumerate(without_images(dataset)) if place not in left_out)
        for index, example in enumerate(kept):
            seen, draw = seen + 1, Draw(name, index, 0)
            prompt = max(prompt, (_words(task.text(example), example), draw))
            for turn, explanation in enumerate(example.explanations or [example.model_explanation]):
                target = max(target, (_words(explanation, example), draw._replace(epoch=turn)))
            if time.monotonic() > deadline:
                break
    return Longest(prompt[1], target[1], seen)


def _words(text: str, example: Example) -> int:
    boxes = len(mentions(example.boxes).findall(text)) if example.boxes else 0
    return len(text.split()) + _BOX_WORDS * boxes
