"""A task of the user's own. No published protocol binds it, so its rules are simply fair: texts
reach the model as they were typed, and saying what was taught scores 100.
"""

import dataclasses
from collections.abc import Collection, Sequence

from ofax.records import Example
from ofax.tasks.choices import choices_named, movable, naming
from ofax.tasks.general import General
from ofax.tasks.sameness import same_answer
from ofax.tasks.spelling import INVISIBLE, visible


class Own(General):
    published = False

    def spoken(self, answer: str) -> str:
        return super().spoken(visible(answer))

    def taught(self, explanation: str) -> str:
        return super().taught(INVISIBLE.sub("", explanation))

    def credit(self, answer: str, example: Example, told_apart: Collection[str] = ()) -> float:
        said = _several(answer, example.choices) or answer
        earned = (
            credit
            for gold, credit in example.answers.items()
            if same_answer(said, gold, example.choices, told_apart)
        )
        return max(earned, default=0.0)

    def movable(self, example: Example) -> list[range]:
        return movable(example.choices)

    def reordered(self, example: Example, order: Sequence[int]) -> Example:
        """An answer that names several choices follows their order."""
        moved = super().reordered(example, order)
        answers = {_several(each, moved.choices) or each: n for each, n in example.answers.items()}
        return dataclasses.replace(moved, answers=answers)

    def as_scored(self, explanation: str) -> str:
        """Without a final full stop, which a model is taught to leave out."""
        while explanation != (shorter := super().as_scored(visible(explanation)).rstrip(". ")):
            explanation = shorter
        return explanation


def _several(answer: str, choices: Sequence[str]) -> str | None:
    """An answer that lists choices, with those in their own order."""
    named = [] if answer in choices else choices_named(answer.removesuffix("."), choices)
    return naming(named) if len(named) > 1 else None
