"""Precision, recall and F1 for each answer, and the confusion table, from 0 to 100."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from ofax.evaluation.rows import Row
from ofax.results import Decisions, Label
from ofax.tasks.sameness import words_of

OTHER = "(other)"
"""Stands for every reply that is none of the answers."""
MOST_ANSWERS = 20
"""With more, the confusion table holds only the cells that have rows."""


def _answer_set(rows: Sequence[Row]) -> list[str]:
    """Empty unless each row has one right answer, and all come from one small set."""
    if not rows or any(len(row.example.answers) != 1 for row in rows):
        return []
    offered = {frozenset(row.rules.candidates(row.example)) for row in rows}
    right = sorted({answer for row in rows for answer in row.example.answers})
    if len(offered) == 1 and all(offered):
        return sorted({*offered.pop(), *right})
    recurring = len(right) <= min(MOST_ANSWERS, len(rows) / 2)
    chosen = {row.said.answer for row in rows if row.said.answer in row.example.choices}
    return sorted({*right, *chosen}) if recurring else []


def confusion_columns(rows: Sequence[Row], credit: Callable[[Row], float]) -> list[str]:
    """The answer that each row was taken for. Empty where the rows have no confusion table."""
    answers = _answer_set(rows)
    if len(answers) < 2:
        return []
    known = set(answers)
    by_words = defaultdict(list)
    for answer in answers:
        by_words[words_of(answer)].append(answer)

    @functools.cache
    def meant(answer: str) -> str:
        """The rows share their answers, so any of them will do."""
        if answer in known:
            return answer
        row = replace(rows[0], said=replace(rows[0].said, answer=answer))
        possible = answers
        if len(answers) > MOST_ANSWERS:  # Too many to try each.
            possible = by_words[words_of(row.rules.named_in(answer, row.example))]
        for each in possible:
            if credit(replace(row, example=replace(row.example, answers={each: 1.0}))):
                return each
        return OTHER

    return [row.example.best_answer if credit(row) else meant(row.said.answer) for row in rows]


def label_figures(rows: Sequence[Row], credit: Callable[[Row], float]) -> Decisions:
    """`labels` and `confusion`, or nothing. As in scikit-learn, a share of no rows is 0."""
    said = confusion_columns(rows, credit)
    if not said:
        return {}
    answers = _answer_set(rows)
    taken_for = {answer: Counter[str]() for answer in answers}
    for row, answer in zip(rows, said, strict=True):
        taken_for[row.example.best_answer][answer] += 1
    given = Counter(answer for counts in taken_for.values() for answer in counts.elements())
    columns = [*answers, OTHER] if given[OTHER] else answers
    labels: dict[str, Label] = {}
    confusion = {}
    for answer, counts in taken_for.items():
        hits = counts[answer]
        labels[answer] = {
            "precision": 100 * hits / (given[answer] or 1),
            "recall": 100 * hits / (counts.total() or 1),
            "f1": 200 * hits / (given[answer] + counts.total() or 1),
            "rows": counts.total(),
        }
        shown = columns if len(answers) <= MOST_ANSWERS else counts
        confusion[answer] = {each: counts[each] for each in shown}
    return {"labels": labels, "confusion": confusion}
