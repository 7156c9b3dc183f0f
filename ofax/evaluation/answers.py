"""Each row's credit under each definition of accuracy. They differ only on VQA-X."""

from collections.abc import Callable

from ofax.evaluation.predictions import Row
from ofax.tasks import TASKS, rules_of
from ofax.tasks.vqa_answers import normalise


def majority_candidates(row: Row) -> list[str]:
    """The answers that could be the majority's. Scores stop at four votes, so several may tie."""
    if row.majority_answer is not None:
        return [row.majority_answer]
    votes = row.answer_counts or row.gold_answers
    return [answer for answer in votes if votes[answer] == max(votes.values())]


def _majority(row: Row) -> float:
    first = dict.fromkeys(majority_candidates(row)[:1], 1.0)
    return rules_of(row.task).credit(row.answer, first, row.choices or ())


def _lenient(row: Row) -> float:
    answer = normalise(row.answer)
    if row.task in TASKS:
        answer = TASKS[row.task].meant(answer)
    scores = (score for gold, score in row.gold_answers.items() if normalise(gold) == answer)
    return max(row.credit, max(scores, default=0.0) if answer else 0.0)


ACCURACIES: dict[str, Callable[[Row], float]] = {
    "soft": lambda row: row.credit,
    "any": lambda row: float(row.credit > 0),
    "majority": _majority,
    "lenient": _lenient,  # As soft, but "Yes." counts as "yes". For models that were not tuned.
}

LENIENCY = (
    'Lenient accuracy forgives case, punctuation and articles, as in "Baseball." for "baseball". '
    "Where it is higher, strict accuracy and the filtered view measure spelling too."
)


def describe_gap(strict: float | None, lenient: float | None) -> str | None:
    """Says so if the spelling of answers costs a point or more."""
    if strict is None or lenient is None or lenient - strict < 1:
        return None
    return f"{strict:.1f} strictly and {lenient:.1f} leniently"


def credit_under(protocol: str) -> Callable[[Row], float]:
    """What decides whether a row is shown, and calibrated, as right."""
    return ACCURACIES["lenient" if protocol == "lenient" else "soft"]
