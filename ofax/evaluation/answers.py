"""Each row's credit under each definition of accuracy. They differ only on VQA-X."""

from collections.abc import Callable

from ofax.evaluation.predictions import Row
from ofax.tasks import TASKS
from ofax.vqa import normalise


def majority_candidates(row: Row) -> list[str]:
    """The answers that could be the majority's. Scores stop at four votes, so several may tie."""
    if row.majority_answer is not None:
        return [row.majority_answer]
    votes = row.answer_counts or row.gold_answers
    return [answer for answer in votes if votes[answer] == max(votes.values())]


def _lenient(row: Row) -> float:
    answer = normalise(row.answer)
    if row.task in TASKS:
        answer = TASKS[row.task].meant(answer)
    scores = (score for gold, score in row.gold_answers.items() if normalise(gold) == answer)
    return max(row.credit, max(scores, default=0.0) if answer else 0.0)


ACCURACIES: dict[str, Callable[[Row], float]] = {
    "soft": lambda row: row.credit,
    "any": lambda row: float(row.credit > 0),
    "majority": lambda row: float(
        bool(row.answer) and majority_candidates(row)[:1] == [row.answer]
    ),
    "lenient": _lenient,  # As soft, but "Yes." counts as "yes". For models that were not tuned.
}
