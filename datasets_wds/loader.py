"""One rank's micro-batches for each step.

Step s (counting from 1) takes the sampler's positions (s-1)·B to s·B - 1, and the ranks deal
them out like cards, with any rows that share a picture as one card.
A rank sorts its share by length before cutting it into micro-batches: that
changes no gradient, and saves most of the padding.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from datasets_wds.dataset import REMOTE_READS, ShardDataset
from datasets_wds.moving import Move, Turn, extent_of
from datasets_wds.sampler import Draw, TemperatureSampler, shuffled
from ofax.common.threads import ordered_map
from ofax.models.base import Processor
from ofax.models.batch import Batch
from ofax.records import Box, Example, Prompt
from ofax.tasks import get_task


@dataclass(frozen=True)
class Step:
    number: int
    batches: list[Batch]
    examples: dict[str, int]
    """How many of each task the step holds, over all ranks."""
    places: Sequence[int] = ()
    """Where each of this rank's rows stands in the whole step."""

    def pin_memory(self) -> "Step":
        return replace(self, batches=[batch.pin_memory() for batch in self.batches])


@dataclass(eq=False)
class StepLoader:
    datasets: Mapping[str, ShardDataset]
    sampler: TemperatureSampler
    processor: Processor
    steps: range
    batch_size: int
    micro_batch_size: int
    rank: int = 0
    ranks: int = 1
    explanations: bool = True
    all_answers: bool = False
    all_explanations: bool = False
    shuffle_choices: bool | None = False
    """None shuffles those of the user's own tasks."""
    cut_long_rows: bool = True
    answer_weight: float = 1
    explained_tasks: Collection[str] = ()
    moved_copies: int = 0
    planted: Mapping[int, list[Draw]] = field(default_factory=dict)
    """Steps whose examples are given, and not the sampler's."""
    _extents: dict[tuple[str, int], Box | None] = field(default_factory=dict, init=False)

    def prompt(self, draw: Draw) -> Prompt:
        task, example = get_task(draw.task), self.datasets[draw.task][draw.example]
        is_own = not task.published
        shuffles = is_own if self.shuffle_choices is None else self.shuffle_choices
        if shuffles and example.choices:
            key = f"{self.sampler.seed}/{draw.task}/{draw.example}/{draw.epoch}"
            order = task.order_of_choices(example, lambda place, n: shuffled(place, n, key))
            example = task.reordered(example, order)
        example, words_weight = self._in_turn(draw, example)
        target = task.target(
            example,
            explain=self.explanations,
            turn=draw.epoch if self.all_answers else 0,
            explanation_turn=draw.epoch if self.all_explanations else 0,
        )
        if target:
            target = target.weighted(self.answer_weight, explains=draw.task in self.explained_tasks)
            target = replace(target, words_weight=words_weight)
        prompt = task.prompt(example, target)
        if is_own and not self.cut_long_rows:
            self.processor.check_whole(prompt)
        return prompt

    def _in_turn(self, draw: Draw, example: Example) -> tuple[Example, float]:
        """The row or a moved copy of it, and what its words count. Rows about one picture move
        alike, so that they still share it.
        """
        is_known = example.evidence is not None or example.model_evidence is not None
        has_reason = self.explanations and (example.explanations or example.model_explanation)
        if not (self.moved_copies and is_known and has_reason):
            return example, 1
        dataset = self.datasets[draw.task]
        record = dataset.record_of(draw.example)
        if (draw.task, record) not in self._extents:
            self._extents[draw.task, record] = extent_of(dataset.rows_in(record))
        extent = self._extents[draw.task, record]
        if extent is None:
            return example, 1
        turn = Turn.of(draw.epoch, record, self.moved_copies)
        if turn.copy is not None:
            move = Move.keeping(extent, f"{self.sampler.seed}/{draw.task}/{record}/{turn.copy}")
            example = move(example)
        return example, turn.words_weight

    def _shares(self, number: int) -> bool:
        """A step that is given tries the memory, as rows that share nothing would."""
        return self.sampler.rows_per_picture > 1 and number not in self.planted

    def _places(self, number: int, draws: Sequence[Draw]) -> list[int]:
        """Of this rank's rows. A picture's are parted only where a rank's share ends."""
        cards: dict[object, list[int]] = {}
        for place, (task, example, _) in enumerate(draws):
            picture = (
                (task, self.datasets[task].record_of(example)) if self._shares(number) else place
            )
            cards.setdefault(picture, []).append(place)
        deck = sorted(cards.values(), key=len, reverse=True)
        dealt = [
            place
            for rank in range(self.ranks)
            for card in deck[rank :: self.ranks]
            for place in card
        ]
        share = self.batch_size // self.ranks
        return dealt[self.rank * share : (self.rank + 1) * share]

    def load(self, worker: int = 0, workers: int = 1) -> Iterator[Step]:
        steps = self.steps[worker::workers]
        drawn = ((n, self.planted.get(n) or self.sampler.step(n, self.batch_size)) for n in steps)
        planned, to_fetch = itertools.tee((n, draws, self._places(n, draws)) for n, draws in drawn)
        mine = (draws[place] for _, draws, places in to_fetch for place in places)
        share = self.batch_size // self.ranks
        prompts: Iterator[Prompt] = map(self.prompt, mine)
        if any(dataset.storage.remote for dataset in self.datasets.values()):
            prompts = ordered_map(self.prompt, mine, REMOTE_READS, max(share, REMOTE_READS))
        for number, draws, places in planned:
            own = itertools.islice(prompts, share)
            groups = self.processor.batches(own, self.micro_batch_size, shares=self._shares(number))
            counts = Counter(draw.task for draw in draws)
            longest_first = list(groups)[::-1]  # The others then fit in the memory that it frees.
            yield Step(
                number, longest_first, {task: counts[task] for task in self.datasets}, places
            )
