"""Which example stands at each position of training: a pure function of the seed.

Task t fills a share of the positions proportional to n_t^(1/T). At T = 1 each run of sum(n_t)
positions holds every example once, which is the paper's shuffled concatenation. Within a task,
every example comes once before any comes again.

Any position is reached directly, so resuming needs only a step number. That takes constant memory,
or 8 bytes a row where rows about a picture come together.
The shuffles use no library's random generator, so an upgrade cannot change a run's order.
"""

import copy
import hashlib
from collections.abc import Mapping
from fractions import Fraction
from typing import NamedTuple

from datasets_wds.grouping import Places, grouped_order

BLOCK = 256
"""Each block of this many positions holds its due count of every task, in shuffled order."""


class Draw(NamedTuple):
    task: str
    example: int
    epoch: int


def shuffled(index: int, size: int, key: str) -> int:
    """Where a shuffle of range(size), chosen by `key`, puts `index`.

    A Feistel network permutes the next power of four, and is applied again until the result is
    in range.
    """
    bits = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            digest = hashlib.blake2b(f"{key}/{turn}/{right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(digest)) & mask
        index = left << bits | right
        if index < size:
            return index


class TemperatureSampler:
    def __init__(
        self,
        sizes: Mapping[str, int],
        temperature: float,
        seed: int,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        """`weights` give the tasks' shares directly, in place of the temperature."""
        self.sizes, self.seed = dict(sorted(sizes.items())), seed
        largest = max(sizes.values())
        self._weights = {
            task: Fraction(size if temperature == 1 else (size / largest) ** (1 / temperature))
            for task, size in self.sizes.items()
        }
        if weights:
            self._weights = {task: Fraction(weights[task]) for task in self.sizes}
        self.rows_per_picture = 1
        self._pictures: Mapping[str, Places] = {}
        self._orders: dict[str, tuple[int, Places]] = {}
        self._block: tuple[int, list[tuple[str, int]]] = (-1, [])

    def share(self, task: str) -> float:
        return float(self._weights[task] / sum(self._weights.values()))

    def together(self, rows: int, pictures: Mapping[str, Places]) -> "TemperatureSampler":
        """One that draws up to so many rows about a picture in turn.

        `pictures` has, for each task, the number of rows about each of its pictures.
        """
        sampler = copy.copy(self)
        sampler.rows_per_picture = rows
        sampler._pictures = pictures
        sampler._orders = {}
        return sampler

    def capped(self, epochs: float, budget: int) -> "TemperatureSampler":
        """The mix in which `budget` examples take no task past `epochs`, as in UniMax (2023).

        What a capped task gives up goes to the others, in proportion to their shares.
        """
        counts, left, rest = {}, float(budget), 1.0
        for task in sorted(self.sizes, key=lambda task: -self.share(task) / self.sizes[task]):
            due = left * self.share(task) / rest
            counts[task] = min(due, epochs * self.sizes[task])
            left, rest = left - counts[task], rest - self.share(task)
        return TemperatureSampler(self.sizes, 1, self.seed, counts)

    def at(self, position: int) -> Draw:
        task, count = self._task_at(position)
        epoch, place = divmod(count, self.sizes[task])
        key = f"{self.seed}/{task}/{epoch}"
        if self.rows_per_picture == 1:
            return Draw(task, shuffled(place, self.sizes[task], key), epoch)
        if task not in self._orders or self._orders[task][0] != epoch:
            order = grouped_order(self._pictures[task], self.rows_per_picture, count - place, key)
            self._orders[task] = epoch, order
        return Draw(task, int(self._orders[task][1][place]), epoch)

    def step(self, number: int, size: int) -> list[Draw]:
        """The examples of a step, counting from 1."""
        return [self.at(position) for position in range((number - 1) * size, number * size)]

    def _due(self, positions: int) -> dict[str, int]:
        """Each task's count among the first `positions`. No count ever falls as that grows."""
        counts, rest = {}, sum(self._weights.values())
        for task, weight in self._weights.items():
            counts[task] = positions * weight // rest if weight else 0
            positions -= counts[task]
            rest -= weight
        return counts

    def _task_at(self, position: int) -> tuple[str, int]:
        """The task at a position, and how often it has been drawn before."""
        total = sum(self.sizes.values())  # No block straddles two passes over the data.
        start = position - position % total % BLOCK
        if self._block[0] != start:
            stop = min(start + BLOCK, (start // total + 1) * total)
            counts, after = self._due(start), self._due(stop)
            tasks = [task for task in counts for _ in range(after[task] - counts[task])]
            draws = []
            for slot in range(len(tasks)):
                task = tasks[shuffled(slot, len(tasks), f"{self.seed}/{start}")]
                draws.append((task, counts[task]))
                counts[task] += 1
            self._block = (start, draws)
        return self._block[1][position - start]
