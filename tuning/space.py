"""What a sweep tries, and the training run that each point stands for."""

import itertools
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError
from trainer.settings.config import TrainConfig

Point = dict[str, Any]


@dataclass(frozen=True)
class Range:
    low: float
    high: float

    @property
    def logarithmic(self) -> bool:
        return 0 < 10 * self.low <= self.high


Axis = list[Any] | Range


@dataclass(frozen=True)
class Space:
    base: TrainConfig
    """Its steps, warm-up and intervals refer to the smallest batch size."""
    axes: Mapping[str, Axis]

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
            for name in ("max_steps", "eval_every", "warmup_steps", "decay_steps", "save_every")
        }
        return config.replace(
            **{name: n and max(1, round(n * shrink)) for name, n in steps.items()}
        )

    def describe(self) -> dict[str, Any]:
        axes = {k: v if isinstance(v, list) else f"{v.low}:{v.high}" for k, v in self.axes.items()}
        if without_secrets(axes) != axes:
            raise OfaxError("A trial is named by its values, and one has a password. Download it.")
        return {**self.base.as_json(), **axes}
