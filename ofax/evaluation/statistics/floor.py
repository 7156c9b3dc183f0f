"""A model's boxes beside their floor: what a fixed box gets, without looking at any picture.

That box is the better of training's mean box for the question, and the whole picture.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from ofax.evaluation.guessing import question_of, with_own_guesses
from ofax.evaluation.metrics.boxes import (
    BOXES_FOUND,
    POINTING,
    Match,
    boxes_found,
    match,
    matches,
    pointing,
)
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics import Estimator, Mask, Statistic
from ofax.evaluation.statistics.bootstrap import SAMPLES, draw, estimate, interval
from ofax.models.lessons import FIXED_FROM, MOST_QUESTIONS
from ofax.readers.fields.evidence import SHARES
from ofax.records import Box, rescaled
from ofax.results import BoxFigure, BoxFigures, BoxScores

_WHOLE_PICTURE = (0.0, 0.0, 1.0, 1.0)
_STATISTICS = {POINTING: pointing, BOXES_FOUND: boxes_found}


def against_a_fixed_box(rows: Sequence[Row]) -> BoxScores | None:
    """Of one task's rows, answered rightly or not. None if none has known evidence."""
    known = [row for row in rows if row.example.evidence is not None]
    if not known:
        return None
    from_train = any(row.guess is not None for row in known)
    known = known if from_train else with_own_guesses(known)
    questions = _by_question(known)
    scores = cast(BoxScores, _figures(known))
    scores["broken"] = sum(row.said.broken_boxes or 0 for row in rows)
    fixed = [own for own in questions if len({row.group for row in own}) >= FIXED_FROM]
    if (
        len(questions) > 1
        and len(fixed) <= MOST_QUESTIONS
        and 2 * sum(map(len, fixed)) >= len(known)
    ):
        scores["questions"] = [
            {"question": own[0].example.question, **_figures(own)} for own in fixed
        ]
    return scores


def _by_question(rows: Sequence[Row]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[question_of(row.example)].append(row)
    return list(groups.values())


def _figures(rows: Sequence[Row]) -> BoxFigures:
    groups = _fixed_groups(rows)
    rows = [row for own in groups for row in own]
    matched = matches(rows)
    pictures = [row.group for row in rows]
    figures = {}
    for metric, statistic in _STATISTICS.items():
        fixed = statistic([each for own in groups for each in _best_fixed(own, statistic)])
        own = metric.estimator(statistic(matched), rows)
        everywhere: Mask = np.ones(len(rows), bool)
        drawn = draw({"own": own, "floor": Estimator(fixed, everywhere)}, pictures, SAMPLES)
        leads = drawn["own"] - drawn["floor"]
        is_unanimous = len(set(pictures)) >= FIXED_FROM and bool((leads > 0).all())
        lead = interval(leads)
        figures[metric.name] = BoxFigure(
            value=estimate(drawn["own"]),
            interval=interval(drawn["own"]),
            floor=estimate(drawn["floor"]),
            ahead=lead[0] > 0 if lead else is_unanimous,
        )
    return {
        "rows": len(rows),
        "true_boxes": sum(each.true for each in matched),
        "predicted_boxes": sum(each.predicted for each in matched),
        "pointing": figures["pointing"],
        "boxes_found": figures["boxes_found"],
    }


def _fixed_groups(rows: Sequence[Row]) -> list[list[Row]]:
    """Rare questions share one choice of box. A choice for each row would be no fixed box."""
    groups = _by_question(rows)
    rare = [row for own in groups if len(own) < FIXED_FROM for row in own]
    return [own for own in (*groups, rare) if len(own) >= FIXED_FROM or (own and own is rare)]


def _best_fixed(rows: Sequence[Row], statistic: Callable[[list[Match]], Statistic]) -> list[Match]:
    candidates = [[_with_box(row, row.guessed_box) for row in rows]]
    if all(row.example.canvas for row in rows):  # A table alone does not say how large they are.
        candidates.append([_with_box(row, _WHOLE_PICTURE) for row in rows])
    weights = np.ones((1, len(rows)))
    return max(candidates, key=lambda matched: np.nan_to_num(statistic(matched)(weights)[0]))


def _with_box(row: Row, shares: Box | None) -> Match:
    fixed = rescaled({"": [shares]}, SHARES, row.example.canvas or SHARES) if shares else {}
    return match(fixed, row.example.evidence or {})
