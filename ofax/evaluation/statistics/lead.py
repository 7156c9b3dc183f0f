"""A model's lead over guessing, with an interval that holds for few rows and for many looks.

The interval is Bonett and Price's for paired shares, which adds a row won and a row lost. Here it
sums over pictures, and takes Student's t. Resampling cannot reach the tails that many looks need.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np

from ofax.evaluation.guessing import question_of, with_own_guesses
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics.bootstrap import FEWEST_GROUPS
from ofax.models.lessons import FIXED_FROM, MOST_QUESTIONS
from ofax.results import Guess, Lead, Verdict

_RISK = 0.025
_WORTH_SHOWING = 5
"""A lead of so many points that the rows cannot confirm calls for more rows."""


class _Outcome(NamedTuple):
    picture: str
    guessed: float
    answered: float


def against_guessing(
    runs: Sequence[Sequence[Row]], credit: Callable[[Row], float], looks: int = 1
) -> Guess | None:
    """Of one system's runs on the same rows of one task. None if they have no right answers.

    `looks` is the number of models, chosen among by these rows, that the interval allows for.
    """
    alike = [own for own in zip(*runs, strict=True) if own[0].labelled]
    rows = [next((row for row in own if row.guess is not None), own[0]) for own in alike]
    if not rows:
        return None
    from_train = all(row.guess is not None for row in rows)
    by_question: dict[str, list[_Outcome]] = defaultdict(list)
    spelt: dict[str, str] = {}
    for row, own in zip(rows if from_train else with_own_guesses(rows), alike, strict=True):
        guessing = replace(row, said=replace(row.said, answer=row.guess or ""))
        question = spelt.setdefault(question_of(row.example), row.example.question)
        by_question[question].append(_Outcome(row.group, credit(guessing), fmean(map(credit, own))))
    every = [outcome for own in by_question.values() for outcome in own]
    guess = cast(Guess, {**_lead(every, looks), "looks": looks, "from_train": from_train})
    fixed = {
        question: own
        for question, own in by_question.items()
        if len({each.picture for each in own}) >= FIXED_FROM
    }
    is_most = 2 * sum(map(len, fixed.values())) >= len(rows)
    if len(by_question) > 1 and len(fixed) <= MOST_QUESTIONS and is_most:
        guess["questions"] = [
            {"question": name, **_lead(own, looks)} for name, own in fixed.items()
        ]
    return guess


def _lead(outcomes: Sequence[_Outcome], looks: int) -> Lead:
    guessed = 100 * fmean(each.guessed for each in outcomes)
    answered = 100 * fmean(each.answered for each in outcomes)
    interval = _interval(outcomes, looks)
    verdict = _verdict(guessed, answered, interval)
    return {
        "rows": len(outcomes),
        "accuracy": guessed,
        "lead": answered - guessed,
        "interval": None if interval is None else np.clip(interval, -100, 100).tolist(),
        "ahead": verdict == "ahead",
        "verdict": verdict,
    }


def _interval(outcomes: Sequence[_Outcome], looks: int) -> list[float] | None:
    from scipy.special import stdtrit

    gains: dict[str, list[float]] = defaultdict(list)
    for each in outcomes:
        gains[each.picture].append(each.answered - each.guessed)
    if len(gains) < FEWEST_GROUPS:
        return None
    sums, sizes = np.array([*((sum(own), len(own)) for own in gains.values()), (1, 1), (-1, 1)]).T
    centre = sums.sum() / sizes.sum()
    error = np.linalg.norm(sums - centre * sizes) / sizes.sum()
    reach = error * stdtrit(len(sums) - 1, 1 - _RISK / looks)
    return [100 * (centre - reach), 100 * (centre + reach)]


def _verdict(guessed: float, answered: float, interval: list[float] | None) -> Verdict:
    if interval is None:
        return "too_few_rows"
    low, high = interval
    if low > 0:
        return "ahead"
    is_promising = answered - guessed >= max(_WORTH_SHOWING, (high - low) / 4)
    return "too_few_rows" if is_promising or guessed < answered == 100 else "no_better"
