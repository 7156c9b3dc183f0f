"""Finds the training rows that need the most memory: by their tokens, and by their pixels."""

import heapq
import itertools
import math
import tarfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from datasets_wds.dataset import ShardDataset
from datasets_wds.sampler import Draw
from datasets_wds.stream import with_image_sizes
from ofax.errors import OfaxError
from ofax.models.base import Processor
from ofax.models.batch import Row
from ofax.records import Example, Prompt, mentions
from ofax.tasks import get_task

_SECONDS = 90
_KEPT = 16
"""Rows that each ranking keeps. A larger micro-batch repeats them."""
_BOX_BYTES = 40


@dataclass(frozen=True)
class Candidates:
    """The rows that look largest before any is tokenized."""

    draws: list[Draw]
    rows_seen: int


@dataclass(frozen=True)
class Largest:
    """Each ranking starts with the rows that decide how far a micro-batch is padded."""

    draws: list[Draw]
    by_tokens: list[Row]
    by_pixels: list[Row]

    def micro_batches(self, size: int) -> list[list[Row]]:
        rankings = (self.by_tokens, self.by_pixels)
        return [list(itertools.islice(itertools.cycle(rows), size)) for rows in rankings]

    def step(self, size: int, ranks: int) -> list[Draw]:
        """A step in which every rank has the largest rows of both kinds."""
        rows = itertools.chain.from_iterable(zip(self.by_tokens, self.by_pixels, strict=True))
        share = itertools.islice(itertools.cycle(rows), size // ranks)
        return [self.draws[row.place] for row in share for _ in range(ranks)]


def find_candidates(datasets: Mapping[str, ShardDataset]) -> Candidates:
    """Reads no picture beyond its header. A store that is slow is given up on after a while."""
    rankings: dict[Any, list[tuple[Any, Draw]]] = {}

    def offer(ranking: Any, kept: int, size: Any, draw: Draw) -> None:
        heap = rankings.setdefault(ranking, [])
        (heapq.heappush if len(heap) < kept else heapq.heappushpop)(heap, (size, draw))

    seen = 0
    for name, dataset in datasets.items():
        task = get_task(name)
        left_out = set(dataset.left_out.tolist())
        deadline = time.monotonic() + _SECONDS / len(datasets)
        rows = (row for at, row in enumerate(with_image_sizes(dataset)) if at not in left_out)
        with suppress(tarfile.TarError, ValueError, OfaxError):  # The loader names any damage.
            for index, (example, (width, height)) in enumerate(rows):
                seen += 1
                draw = Draw(name, index, 0)
                prompt = _length(example.context + task.text(example), example)
                offer("prompt", _KEPT, prompt, draw)
                for turn, text in enumerate(example.explanations or [example.model_explanation]):
                    target = _length(text, example) + max(map(len, example.answers), default=0)
                    offer("target", _KEPT, target, draw._replace(epoch=turn))
                offer("pixels", _KEPT, (width * height, prompt), draw)
                # A model that cuts pictures into tiles takes the most for some shape or other.
                offer(round(2 * math.log2(width / height)), 1, (width * height, prompt), draw)
                if time.monotonic() > deadline:
                    break
    draws = {draw for heap in rankings.values() for _, draw in heap}
    return Candidates(sorted(draws or {Draw(name, 0, 0) for name in datasets}), seen)


def _length(text: str, example: Example) -> int:
    """In bytes, which follow a text's tokens in any script, as its words do not."""
    boxes = len(mentions(example.boxes).findall(text)) if example.boxes else 0
    return len(text.encode()) + _BOX_BYTES * boxes


def rank_candidates(
    candidates: Candidates, prompt_of: Callable[[Draw], Prompt], processor: Processor
) -> Largest:
    """By what the model's own processor makes of them."""
    rows = []
    pixel_bytes = []
    for place, draw in enumerate(candidates.draws):
        (row,) = processor.encode_all([prompt_of(draw)])
        picture = row.encoded.picture
        pixel_bytes.append(sum(t.nbytes for t in next(processor.pixels_of([picture])).values()))
        rows.append(Row(place, row.prompt, row.encoded.without_pixels()))

    def source(row: Row) -> int:
        return len(row.encoded.source)

    def target(row: Row) -> int:
        return len(row.encoded.target)

    longest = max(rows, key=lambda row: source(row) + target(row))
    longest_prompt = max(rows, key=source)
    by_tokens = sorted(
        rows, key=lambda row: (row is longest, row is longest_prompt, target(row)), reverse=True
    )
    by_pixels = sorted(rows, key=lambda row: (pixel_bytes[row.place], source(row)), reverse=True)
    return Largest(candidates.draws, by_tokens[:_KEPT], by_pixels[:_KEPT])
