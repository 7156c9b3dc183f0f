"""A task of the user's own. No published protocol binds it, so its rules are simply fair: texts
reach the model as they were typed, and saying what was taught scores 100.
"""

import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence

from ofax.tasks.general import General

_INVISIBLE = re.compile("[\0-\x08\x0e-\x1b\x7f\u2060]")
"""Characters that some tokenizers cannot spell, or that a processor adds and removes."""


def visible(text: str) -> str:
    """One spelling for texts that a model cannot be taught to tell apart."""
    return unicodedata.normalize("NFC", " ".join(_INVISIBLE.sub("", text).split()))


class Own(General):
    verbatim = True

    def spoken(self, answer: str) -> str:
        return super().spoken(visible(answer))

    def taught(self, explanation: str) -> str:
        return super().taught(_INVISIBLE.sub("", explanation))

    def credit(self, answer: str, accepted: Mapping[str, float], choices: Sequence[str]) -> float:
        """Letter case counts only where it tells one choice from another."""
        said = visible(answer)
        same = operator.eq if said in map(visible, choices) else _same_but_for_case
        scores = (score for gold, score in accepted.items() if same(visible(gold), said))
        return max(scores, default=0.0) if said else 0.0

    def as_scored(self, explanation: str) -> str:
        """Without a final full stop, which a model is taught to leave out."""
        while explanation != (shorter := super().as_scored(visible(explanation)).rstrip(". ")):
            explanation = shorter
        return explanation


def _same_but_for_case(first: str, second: str) -> bool:
    """Only capitals spell ß as SS. In small letters, Maße and Masse are two words."""
    words = [visible(text.lower()) for text in (first, second)]
    if not (first.isupper() or second.isupper()) and len({w.count("ß") for w in words}) > 1:
        return False
    return words[0].casefold() == words[1].casefold()
