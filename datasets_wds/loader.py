"""One rank's micro-batches for each step.

Step s (counting from 1) takes the sampler's positions (s-1)·B to s·B - 1, and the ranks deal
them out like cards. A rank sorts its share by length before cutting it into micro-batches: that
changes no gradient, and saves most of the padding.
"""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from datasets_wds.dataset import ShardDataset
from datasets_wds.sampler import Draw, TemperatureSampler, shuffled
from ofax.common.threads import ordered_map
from ofax.models.base import Batch, Processor
from ofax.records import Prompt
from ofax.tasks import get_task

_REMOTE_READS = 16
"""Range requests that each worker has in flight."""


@dataclass(frozen=True)
class Step:
    number: int
    batches: list[Batch]
    examples: dict[str, int]
    """How many of each task the step holds, over all ranks."""

    def pin_memory(self) -> "Step":
        return Step(self.number, [batch.pin_memory() for batch in self.batches], self.examples)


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
    planted: Mapping[int, list[Draw]] = field(default_factory=dict)
    """Steps whose examples are given, and not the sampler's."""

    def prompt(self, draw: Draw) -> Prompt:
        task, example = get_task(draw.task), self.datasets[draw.task][draw.example]
        is_own = not task.published
        shuffles = is_own if self.shuffle_choices is None else self.shuffle_choices
        if shuffles and example.choices:
            key = f"{self.sampler.seed}/{draw.task}/{draw.example}/{draw.epoch}"
            order = task.order_of_choices(example, lambda place, n: shuffled(place, n, key))
            example = task.reordered(example, order)
        target = task.target(
            example,
            explain=self.explanations,
            turn=draw.epoch if self.all_answers else 0,
            explanation_turn=draw.epoch if self.all_explanations else 0,
        )
        explains = draw.task in self.explained_tasks
        prompt = task.prompt(
            example, target and target.weighted(self.answer_weight, explains=explains)
        )
        if is_own and not self.cut_long_rows:
            self.processor.check_whole(prompt)
        return prompt

    def load(self, worker: int = 0, workers: int = 1) -> Iterator[Step]:
        steps = self.steps[worker::workers]
        planned, to_fetch = itertools.tee(
            self.planted.get(n) or self.sampler.step(n, self.batch_size) for n in steps
        )
        mine = (draw for draws in to_fetch for draw in draws[self.rank :: self.ranks])
        share = self.batch_size // self.ranks
        prompts: Iterator[Prompt] = map(self.prompt, mine)
        if any(dataset.storage.remote for dataset in self.datasets.values()):
            prompts = ordered_map(self.prompt, mine, _REMOTE_READS, max(share, _REMOTE_READS))
        for number, draws in zip(steps, planned, strict=True):
            groups = self.processor.batches(itertools.islice(prompts, share), self.micro_batch_size)
            counts = Counter(draw.task for draw in draws)
            longest_first = list(groups)[::-1]  # The others then fit in the memory that it frees.
            yield Step(number, longest_first, {task: counts[task] for task in self.datasets})
