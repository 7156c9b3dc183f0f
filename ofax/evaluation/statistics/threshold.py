"""The confidence above which a model's answers can be left to it.

The lowest threshold that merely fits some rows misses its target on new rows half of the time. So
this is "Learn then Test" (Angelopoulos et al. 2021): going down from the surest rows, each
threshold must reach the target with its one-sided 90% Clopper-Pearson bound, and the search stops
at the first that does not.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ofax.evaluation.statistics import Array
from ofax.results import Review, Threshold

_RISK = 0.1
_EARLY_MISTAKES = 2
"""The search starts where so many mistakes still pass, or one early mistake would end it."""


def _lower_bound(hits: float, rows: float) -> float:
    from scipy.special import betaincinv

    return float(betaincinv(hits, rows - hits + 1, _RISK)) if hits > 0 else 0.0


def _rows_needed(target: float, mistakes: int) -> int:
    fewest = math.ceil(math.log(_RISK) / math.log(target))
    return next(n for n in itertools.count(fewest) if _lower_bound(n - mistakes, n) >= target)


def _independent_rows(groups: Sequence[str]) -> float:
    """Questions about one picture may all stand or fall together (Kish's effective size)."""
    sizes = np.array(list(Counter(groups).values()))
    return float(sizes.sum() ** 2 / (sizes**2).sum())


def _shortest_between(low: float, high: float) -> float:
    """A number that is easy to type, above `low` and up to `high`."""
    candidates = (math.floor(high * 10**digits) / 10**digits for digits in range(2, 16))
    return next((value for value in candidates if low < value <= high), high)


def find_threshold(
    confidence: Array, credit: Array, groups: Sequence[str], percent: float
) -> Threshold:
    target = percent / 100
    order = np.argsort(-confidence, kind="stable")
    surest = confidence[order]
    pictures = [groups[place] for place in order]
    independent = _independent_rows(pictures)
    found: Threshold = {"target": percent, "confidence": None, "coverage": 0.0, "accuracy": None}
    needed = _rows_needed(target, 0)
    if independent < needed:
        return found | {
            "reason": f"there is no threshold. Even without a mistake, {percent:g}% takes "
            f"{needed:,} pictures, and these count as {independent:,.0f}."
        }
    start = min(
        math.ceil(_rows_needed(target, _EARLY_MISTAKES) * len(order) / independent), len(order)
    )
    step = max(start // 4, len(order) // 200, 1)
    for count in [*range(start, len(order), step), len(order)]:
        kept = int((surest >= surest[count - 1]).sum())  # Ties go together.
        accuracy = float(credit[order[:kept]].mean())
        size = _independent_rows(pictures[:kept])
        if _lower_bound(accuracy * size, size) < target:
            break
        below = surest[kept] if kept < len(order) else -1.0
        found["confidence"] = _shortest_between(below, float(surest[kept - 1]))
        found["coverage"] = 100 * kept / len(order)
        found["accuracy"] = 100 * accuracy
    if found["confidence"] is None:
        return found | {
            "reason": f"The surest {kept:,} answers are {100 * accuracy:.1f}% right, which is too "
            f"little, or on too few rows, to promise {percent:g}%. Look at the surest mistakes in "
            "the report, whose labels may be wrong, or lower --target-accuracy."
        }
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
