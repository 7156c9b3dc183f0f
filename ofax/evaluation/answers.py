"""Each row's credit under each definition of accuracy. They differ only on VQA-X."""

from collections.abc import Callable

from ofax.evaluation.rows import Row
from ofax.tasks.vqa_answers import normalise


def majority_candidates(row: Row) -> list[str]:
    """The answers that could be the majority's. Scores stop at four votes, so several may tie."""
    if row.majority_answer is not None:
        return [row.majority_answer]
    votes = row.example.votes or row.example.answers
    return [answer for answer in votes if votes[answer] == max(votes.values())]


def _majority(row: Row) -> float:
    first = dict.fromkeys(majority_candidates(row)[:1], 1.0)
    return row.rules.credit(row.said.answer, first, row.example.choices)


def _lenient(row: Row) -> float:
    answer = row.rules.meant(normalise(row.said.answer))
    scores = (score for gold, score in row.example.answers.items() if normalise(gold) == answer)
    return max(row.credit, max(scores, default=0.0) if answer else 0.0)


ACCURACIES: dict[str, Callable[[Row], float]] = {
    "soft": lambda row: row.credit,
    "any": lambda row: float(row.credit > 0),
    "majority": _majority,
    "lenient": _lenient,  # As soft, but "Yes." counts as "yes". For models that were not tuned.
}
