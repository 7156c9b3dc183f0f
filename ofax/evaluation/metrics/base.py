"""What a metric is, and what it is given. One that cannot run is never given a number."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from ofax.errors import OfaxError
from ofax.evaluation.row_scores import RowScores
from ofax.evaluation.rows import Examples, Row
from ofax.evaluation.statistics import Estimator, Mask, Statistic

T = TypeVar("T")


class Unavailable(OfaxError):
    """Says why a metric cannot run here, and what would let it."""


class Unreadable(Unavailable):
    """The metric runs, but cannot judge one task's texts."""


class Shared(ExitStack):
    """Holds what is slow to make, such as a model or a Java process, until the job ends."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[Any, Any] = {}

    def get(self, make: Callable[..., T], *arguments: Any) -> T:
        if (make, arguments) not in self._made:
            self._made[make, arguments] = make(*arguments)
        return self._made[make, arguments]

    def open(self, make: Callable[..., AbstractContextManager[T]], *arguments: Any) -> T:
        """The same, of what must be closed."""
        return self.get(self.enter_context, self.get(make, *arguments))


@dataclass(frozen=True, eq=False)
class Corpus:
    """One task's rows."""

    rows: Sequence[Row]
    explanations: list[str]
    """As the protocol has them scored."""
    ptb: bool
    bertscore_model: str | None
    examples: Examples
    kept: RowScores
    shared: Shared

    @functools.cached_property
    def references(self) -> list[list[str]]:
        """A row without any has an empty one, and does not count."""
        return [row.references or [""] for row in self.rows]

    @property
    def every_reference(self) -> list[str]:
        return [text for texts in self.references for text in texts]


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    compute: Callable[[Corpus], Statistic]
    meaning: str = ""
    """For the report's list of terms."""
    scale: float = 100
    """What the statistic is multiplied by."""
    is_percentage: bool = True
    needs_references: bool = True
    counts: Callable[[Row], bool] | None = None
    """Which rows it rests on, if only some. Scores without any such row do not name it."""
    is_share: bool = False
    """As `Estimator.is_share`."""

    def estimator(
        self, statistic: Statistic, rows: Sequence[Row], among: Mask | bool = True
    ) -> Estimator:
        counted = np.array([self.counts is None or self.counts(row) for row in rows])
        return replace(statistic.over(among & counted, self.scale), is_share=self.is_share)
