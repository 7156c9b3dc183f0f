"""Each row's credit under each definition of accuracy. They differ only on VQA-X."""

from collections.abc import Callable
from dataclasses import replace

from ofax.evaluation.rows import Row


def majority_candidates(row: Row) -> list[str]:
    """The answers that could be the majority's. Scores stop at four votes, so several may tie."""
    if row.majority_answer is not None:
        return [row.majority_answer]
    votes = row.example.votes or row.example.answers
    return [answer for answer in votes if votes[answer] == max(votes.values())]


def _majority(row: Row) -> float:
    example = replace(row.example, answers=dict.fromkeys(majority_candidates(row)[:1], 1.0))
    return row.rules.credit(row.said.answer, example, row.told_apart)


def _lenient(row: Row) -> float:
    return row.rules.lenient_credit(row.said.answer, row.example, row.told_apart)


ACCURACIES: dict[str, Callable[[Row], float]] = {
    "soft": lambda row: row.credit,
    "any": lambda row: float(row.credit > 0),
    "majority": _majority,
    "lenient": _lenient,  # As soft, but "Yes." counts as "yes". For models that were not tuned.
}
