"""How well a reply's boxes lie on the true ones, whatever their phrases say.

Boxes are matched one to one, so a box that is repeated or added earns nothing, and costs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ofax.evaluation.metrics.base import Corpus, Metric
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics import Array, Statistic, mean
from ofax.records import Evidence, boxes_in

FOUND_FROM = 0.5


class Match(NamedTuple):
    overlaps: Array
    """The IoU of each pair."""
    predicted: int
    true: int

    @property
    def pointing(self) -> float:
        """From 0 to 1. To point at nothing, where there is nothing, is right."""
        boxes = self.predicted + self.true
        return 2 * float(self.overlaps.sum()) / boxes if boxes else 1.0

    @property
    def found(self) -> int:
        return int((self.overlaps >= FOUND_FROM - 1e-9).sum())


def iou(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> Array:
    """[first, second]: each pair's intersection over its union."""
    one = np.array(first, float).reshape(-1, 1, 4)
    other = np.array(second, float).reshape(1, -1, 4)
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(-1)
    areas = [(boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (one, other)]
    return shared / np.maximum(areas[0] + areas[1] - shared, 1e-12)


def match(predicted: Evidence | None, true: Evidence) -> Match:
    """For the greatest sum of IoU."""
    from scipy.optimize import linear_sum_assignment

    pairs = iou(boxes_in(predicted), boxes_in(true))
    return Match(pairs[linear_sum_assignment(pairs, maximize=True)], *pairs.shape)


def matches(rows: Sequence[Row]) -> list[Match]:
    """A row whose evidence is unknown has neither kind of box."""
    known = ((row.said.evidence, row.example.evidence) for row in rows)
    return [match({}, {}) if true is None else match(said, true) for said, true in known]


def pointing(matched: Sequence[Match]) -> Statistic:
    counted = np.array([each.predicted + each.true > 0 for each in matched])
    return mean(counted * [each.pointing for each in matched], counted)


def boxes_found(matched: Sequence[Match]) -> Statistic:
    return mean([each.found for each in matched], [each.true for each in matched])


def _pointing(corpus: Corpus) -> Statistic:
    return pointing(matches(corpus.rows))


def _boxes_found(corpus: Corpus) -> Statistic:
    return boxes_found(matches(corpus.rows))


def _has_any_box(row: Row) -> bool:
    return row.example.evidence is not None and bool(row.example.evidence or row.said.evidence)


POINTING = Metric(
    "pointing",
    "pointing",
    _pointing,
    "How far a row's boxes overlap the true ones, as IoU. A missing or an extra box counts as 0.",
    needs_references=False,
    counts=_has_any_box,
)
BOXES_FOUND = Metric(
    "boxes_found",
    "boxes found",
    _boxes_found,
    "The share of the true boxes that one of the model's overlaps by an IoU of 0.5 or more.",
    needs_references=False,
    counts=lambda row: bool(row.example.evidence),
    is_share=True,
)
METRICS = (POINTING, BOXES_FOUND)
