"""Precision, recall and F1 for each answer, and the confusion table, from 0 to 100."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from ofax.evaluation.rows import Row
from ofax.results import Decisions, Label

OTHER = "(other)"
"""Stands for every reply that is none of the answers."""
_MOST_ANSWERS = 20


def _answer_set(rows: Sequence[Row]) -> list[str]:
    """Empty unless each row has one right answer, and all come from one small set."""
    if not rows or any(len(row.example.answers) != 1 for row in rows):
        return []
    offered = {tuple(sorted(row.rules.candidates(row.example))) for row in rows}
    right = sorted({answer for row in rows for answer in row.example.answers})
    if len(offered) == 1 and () not in offered:
        return sorted({*offered.pop(), *right})
    recurring = len(right) <= min(_MOST_ANSWERS, len(rows) / 2)
    return right if recurring else []


def label_figures(rows: Sequence[Row], credit: Callable[[Row], float]) -> Decisions:
    """`labels` and `confusion`, or nothing. As in scikit-learn, a share of no rows is 0."""
    answers = _answer_set(rows)
    if len(answers) < 2:
        return {}

    def said(row: Row) -> str:
        for answer in (row.example.best_answer, *answers):
            if credit(replace(row, example=replace(row.example, answers={answer: 1.0}))):
                return answer
        return OTHER

    pairs = Counter((row.example.best_answer, said(row)) for row in rows)
    columns = [*answers, OTHER] if any(given == OTHER for _, given in pairs) else answers
    confusion = {right: {given: pairs[right, given] for given in columns} for right in answers}
    labels: dict[str, Label] = {}
    for answer in answers:
        hits = confusion[answer][answer]
        actual = sum(confusion[answer].values())
        predicted = sum(counts[answer] for counts in confusion.values())
        labels[answer] = {
            "precision": 100 * hits / (predicted or 1),
            "recall": 100 * hits / (actual or 1),
            "f1": 200 * hits / (predicted + actual or 1),
            "rows": actual,
        }
    return {"labels": labels, "confusion": confusion}
