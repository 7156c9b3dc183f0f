"""A task of the user's own. No published protocol binds it, so its rules are simply fair: texts
reach the model as they were typed, and saying what was taught scores 100.
"""

import dataclasses
import operator
from collections.abc import Mapping, Sequence

from ofax.records import Example
from ofax.tasks.choices import choices_named, movable, naming
from ofax.tasks.general import General
from ofax.tasks.spelling import INVISIBLE, TRUTHS, as_any_program_writes, differ_in_a_unit, visible


class Own(General):
    published = False

    def spoken(self, answer: str) -> str:
        return super().spoken(visible(answer))

    def taught(self, explanation: str) -> str:
        return super().taught(INVISIBLE.sub("", explanation))

    def credit(self, answer: str, accepted: Mapping[str, float], choices: Sequence[str]) -> float:
        """Letter case counts only where it tells one choice from another."""
        said = visible(answer)
        same = operator.eq if said in map(visible, choices) else _same_but_for_spelling
        if several := _several(said, list(map(visible, choices))):
            said = several
        scores = (score for gold, score in accepted.items() if same(visible(gold), said))
        return max(scores, default=0.0) if said else 0.0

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
    named = [] if answer in choices else choices_named(answer, choices)
    return naming(named) if len(named) > 1 else None


def _same_but_for_spelling(gold: str, said: str) -> bool:
    gold, said = (as_any_program_writes(text) for text in (gold, said))
    if differ_in_a_unit(gold, said):
        return False
    return _same_but_for_case(TRUTHS.get(gold, gold), TRUTHS.get(said, said))


def _same_but_for_case(first: str, second: str) -> bool:
    """Only capitals spell ß as SS. In small letters, Maße and Masse are two words."""
    words = [visible(text.lower()) for text in (first, second)]
    if not (first.isupper() or second.isupper()) and len({w.count("ß") for w in words}) > 1:
        return False
    return words[0].casefold() == words[1].casefold()
