"""What a sweep tries, and the training run that each point stands for."""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.errors import OfaxError
from trainer.config import TrainConfig

Point = dict[str, Any]

_NOT_SEARCHABLE = {
    "task",
    "data",
    "out",
    "max_steps",
    "epochs",
    "eval_every",
    "val_rows",
    "stop_after",
    "register",
    "test",
}


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def logarithmic(self) -> bool:
        return 0 < 10 * self.low <= self.high


def parse_axis(name: str, words: Sequence[str], base: TrainConfig) -> list[Any] | Range:
    """Values, or one range LOW:HIGH. A range of whole numbers stands for LOW and its doublings."""
    if name in _NOT_SEARCHABLE:
        raise OfaxError(f"{name} must be the same in every trial. Leave it out of the search.")

    def checked(word: str) -> Any:
        value = int(word) if name == "zero_stage" and word.isdigit() else word
        return base.replace(**{name: value}).model_dump(mode="json")[name]

    if len(words) > 1 or words[0].count(":") != 1 or "/" in words[0]:
        return list(dict.fromkeys(map(checked, words)))
    low, high = map(checked, words[0].split(":"))
    if not isinstance(low, int | float) or not low < high or (isinstance(low, int) and low < 1):
        raise OfaxError(f"{name}: {words[0]} is no range. Write LOW:HIGH, or list the values.")
    if isinstance(low, int):
        return [low << shift for shift in range(int(high // low).bit_length())]
    return Range(low, high)


@dataclass(frozen=True)
class Space:
    base: TrainConfig
    """Its steps, warm-up and intervals refer to the smallest batch size."""
    axes: Mapping[str, list[Any] | Range]

    @property
    def batch_sizes(self) -> list[int]:
        sizes = self.axes["batch_size"]
        assert isinstance(sizes, list)
        return sorted(sizes)

    @property
    def budget(self) -> int:
        """The examples that a trial sees if it runs to its end."""
        return self.base.max_steps * self.batch_sizes[0]

    @property
    def interval(self) -> int:
        """The examples between two comparisons."""
        return min(self.base.eval_every * self.batch_sizes[0], self.budget)

    @property
    def seeds(self) -> list[int]:
        """Several seeds are repeats of each setting, not values to choose among. Else empty."""
        seeds = self.axes.get("seed", [])
        return seeds if isinstance(seeds, list) and len(seeds) > 1 else []

    def setting(self, point: Point) -> Point:
        """What a trial shares with its repeats."""
        return {name: point[name] for name in self.axes if not (self.seeds and name == "seed")}

    def point(self, proposed: Mapping[str, Any]) -> Point:
        """Of what Tune proposed. Its Repeater numbers the repeats, and leaves their seeds to us."""
        point = dict(proposed)
        repeat = point.pop("__trial_index__", None)
        return point if repeat is None else {**point, "seed": self.seeds[repeat]}

    def grid(self, limit: int | None) -> list[Point] | None:
        """Every combination, or None if there is a range. `limit` counts settings, not repeats.

        They come shuffled: ASHA stops a trial only for being worse than earlier ones, so in an
        order in which scores rise it would stop none.
        """
        axes = self.setting(dict(self.axes))
        if not all(isinstance(values, list) for values in axes.values()):
            return None
        points = [
            dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())
        ]
        random.Random(self.base.seed).shuffle(points)
        repeats = [{"seed": seed} for seed in self.seeds] or [{}]
        return [{**point, **repeat} for point in points[:limit] for repeat in repeats]

    def config(self, point: Point, out: Path) -> TrainConfig:
        """The run that sees as many examples as any other, with the same schedule over them."""
        shrink = self.batch_sizes[0] / point["batch_size"]
        config = self.base.replace(**point, out=out, register=None, test=False)
        steps = {
            name: getattr(config, name)
            for name in ("max_steps", "eval_every", "warmup_steps", "save_every")
        }
        return config.replace(
            **{name: n and max(1, round(n * shrink)) for name, n in steps.items()}
        )

    def describe(self) -> dict[str, Any]:
        axes = {k: v if isinstance(v, list) else f"{v.low}:{v.high}" for k, v in self.axes.items()}
        return {**self.base.model_dump(mode="json"), **axes}
