"""A task of the user's own. No published protocol binds it, so its rules are simply fair: texts
reach the model as they were typed, and saying what was taught scores 100.
"""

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
        spelling = visible if visible(answer) in map(visible, choices) else _caseless
        scores = (score for gold, score in accepted.items() if spelling(gold) == spelling(answer))
        return max(scores, default=0.0) if visible(answer) else 0.0

    def as_scored(self, explanation: str) -> str:
        """Without a final full stop, which a model is taught to leave out."""
        while explanation != (shorter := super().as_scored(visible(explanation)).rstrip(". ")):
            explanation = shorter
        return explanation


def _caseless(text: str) -> str:
    return visible(text.lower()).casefold()
