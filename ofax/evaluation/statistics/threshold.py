"""The confidence above which a model's answers can be left to it.

The lowest threshold that merely fits some rows misses its target on new rows half of the time. So
this is "Learn then Test" (Angelopoulos et al. 2021): going down from the surest rows, each
threshold must reach the target with its one-sided Clopper-Pearson bound, and a search stops at the
first that does not.

A few mistakes among the surest rows would end one search, however good the rest are. So the risk
of 10% is divided between several starting points, of which the last is all the rows. A search that
gets as far as the next start hands its risk on (the fallback procedure of Wiens, 2003).
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ofax.evaluation.statistics import Array
from ofax.evaluation.statistics.binomial import independent_rows, lower_bound
from ofax.results import Review, Threshold

_RISK = 0.1
_SHARES_OF_FEW = (0.5, 0.5)
_SHARES_OF_MANY = (0.8, 0.1, 0.1)
"""Of the risk, for each start. A later start has more rows, and so loses less by a small share."""
_EARLY_MISTAKES = 1
"""The first search starts where so many mistakes still pass, or one early mistake would end it."""


def _rows_needed(target: float, mistakes: int, risk: float) -> int:
    counts = itertools.count(max(math.ceil(math.log(risk) / math.log(target)), mistakes + 1))
    return next(n for n in counts if lower_bound(1 - mistakes / n, n, risk) >= target)


def _starts(target: float, rows: int, independent: float) -> dict[int, float]:
    """The risk that each gets. They depend on the number of rows, and never on which are right."""
    has_many = independent > 8 * _rows_needed(target, _EARLY_MISTAKES, _RISK)
    shares = _SHARES_OF_MANY if has_many else _SHARES_OF_FEW
    first = _rows_needed(target, _EARLY_MISTAKES, _RISK * shares[0]) * rows / independent
    risks: dict[int, float] = defaultdict(float)
    for start, share in zip(np.geomspace(first, rows, len(shares)), shares, strict=True):
        risks[math.ceil(min(start, rows))] += _RISK * share
    return risks


def _shortest_between(low: float, high: float) -> float:
    """A number that is easy to type, above `low` and up to `high`."""
    candidates = (math.floor(high * 10**digits) / 10**digits for digits in range(2, 16))
    return next((value for value in candidates if low < value <= high), float(high))


def find_threshold(
    confidence: Array, credit: Array, groups: Sequence[str], percent: float
) -> Threshold:
    target = percent / 100
    order = np.argsort(-confidence, kind="stable")
    surest = confidence[order]
    pictures = [groups[place] for place in order]
    independent = independent_rows(pictures)
    found: Threshold = {"target": percent, "confidence": None, "coverage": 0.0, "accuracy": None}
    needed = _rows_needed(target, 0, _RISK)
    if independent < needed:
        found["reason"] = (
            f"Even without a mistake, {percent:g}% takes {needed:,} pictures, and these count as "
            f"{independent:,.0f}."
        )
        return found
    starts = _starts(target, len(order), independent)
    step = max(min(starts) // 4, len(order) // 200, 1)
    risk = 0.0
    for count in sorted({*starts, *range(min(starts), len(order), step)}):
        risk += starts.get(count, 0.0)
        kept = int((surest >= surest[count - 1]).sum())  # Ties go together.
        accuracy = float(credit[order[:kept]].mean())
        if not risk or lower_bound(accuracy, independent_rows(pictures[:kept]), risk) < target:
            risk = 0.0
            continue
        is_all = kept == len(order)
        found["confidence"] = 0.0 if is_all else _shortest_between(surest[kept], surest[kept - 1])
        found["coverage"] = 100 * kept / len(order)
        found["accuracy"] = 100 * accuracy
    if found["confidence"] is None:
        found["reason"] = (
            f"Neither all answers nor the surest can promise {percent:g}%. Look at the surest "
            "mistakes in the report, whose labels may be wrong, or lower --target-accuracy."
        )
    return found


def review(confidence: Array, credit: Array, min_confidence: float) -> Review:
    """How many answers a threshold hands to a person, and how accurate the others are."""
    kept = confidence >= min_confidence
    return {
        "min_confidence": min_confidence,
        "rows": int((~kept).sum()),
        "coverage": 100 * float(kept.mean()),
        "accuracy": 100 * float(credit[kept].mean()) if kept.any() else None,
    }
