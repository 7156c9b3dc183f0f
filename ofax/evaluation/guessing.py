"""What one would answer without looking at any picture, knowing only the training rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ofax.evaluation.rows import Row
from ofax.evaluation.statistics import Array
from ofax.records import Box, Example, boxes_in
from ofax.tasks.choices import choices_named


def plain_question(text: str) -> str:
    return " ".join(text.casefold().split())


def question_of(example: Example) -> str:
    return plain_question(example.question)


class _MeanBoxes:
    """Of each question and of the whole task, in fractions of the picture."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._sums: dict[str | None, Array] = defaultdict(lambda: np.zeros(4))
        self._boxes: Counter[str | None] = Counter()
        self._rows: Counter[str | None] = Counter()

    def add(self, example: Example, *, is_wanted: bool) -> None:
        shares = np.array(boxes_in(example.evidence)) / np.tile(example.canvas or (1, 1), 2)
        for key in (None, question_of(example)) if is_wanted else (None,):
            self._sums[key] += shares.sum(0)
            self._boxes[key] += len(shares)
            self._rows[key] += 1

    def of(self, example: Example) -> Box | None:
        for key in (question_of(example), None):
            if self._rows[key] >= self._least:
                x1, y1, x2, y2 = (self._sums[key] / self._boxes[key]).round(4).tolist()
                return x1, y1, x2, y2
        return None


class Guesser:
    """A question's commonest answer, or else the commonest among its choices or in its task."""

    def __init__(self, taught: Iterable[Example], rows: Iterable[Row], least: int = 1) -> None:
        """For `rows` of one task. What fewer than `least` examples show does not count."""
        wanted = {question_of(row.example) for row in rows}
        answers: Counter[str] = Counter()
        by_question: dict[str, Counter[str]] = defaultdict(Counter)
        self._boxes = _MeanBoxes(least)
        for example in taught:
            if example.evidence:
                self._boxes.add(example, is_wanted=question_of(example) in wanted)
            if example.answers:
                answers[example.best_answer] += 1
                if (question := question_of(example)) in wanted:
                    by_question[question][example.best_answer] += 1
        self._commonest = min(answers, key=lambda answer: (-answers[answer], answer), default="")
        self._answers = Counter({answer: n for answer, n in answers.items() if n >= least})
        self._by_question = {
            question: Counter({answer: n for answer, n in own.items() if n >= least})
            for question, own in by_question.items()
        }
        self._known: dict[tuple[str, tuple[str, ...]], str] = {}

    def __call__(self, row: Row) -> Row:
        asked = question_of(row.example), tuple(row.rules.candidates(row.example))
        if asked not in self._known:
            self._known[asked] = self._guess(*asked)
        return replace(row, guess=self._known[asked], guessed_box=self._boxes.of(row.example))

    def _guess(self, question: str, offered: Sequence[str]) -> str:
        """Ties go by the alphabet, since the order of choices may give the answer away."""
        own = self._by_question.get(question, Counter())
        several = [answer for answer in own if not offered or choices_named(answer, offered)]
        return min(
            [*offered, *several],
            key=lambda answer: (-own[answer], -self._answers[answer], answer),
            default=self._commonest,
        )


def guessed(rows: Sequence[Row], taught: Callable[[str], Iterable[Example] | None]) -> list[Row]:
    """With their guesses. `taught` gives a task's training rows, if it has any."""
    guessers = {
        task: Guesser(examples, (row for row in rows if row.task == task))
        for task in {row.task for row in rows}
        if (examples := taught(task))
    }
    return [guessers[row.task](row) if row.task in guessers else row for row in rows]


def with_own_guesses(rows: Sequence[Row]) -> list[Row]:
    """Where the training rows are unknown, the rows themselves stand in for them. An answer that
    only one of them has would give itself away.
    """
    return list(map(Guesser((row.example for row in rows), rows, least=2), rows))
