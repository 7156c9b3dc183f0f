"""e-SNLI-VE: does the photo bear out a hypothesis?"""

import re
from collections.abc import Sequence

from ofax.records import Example
from ofax.tasks.base import Task

_WORDS = {"entailment": "yes", "neutral": "maybe", "contradiction": "no"}
_QUESTION = re.compile(r"(?i)\?$|^(what|which|who|whose|where|why|how|is|are|do|does|can)\b")
LABELS = {word: label for label, word in _WORDS.items()}


def squeeze(text: str) -> str:
    """The authors' one pass over tabs and double spaces. Longer runs survive it, shortened."""
    return text.replace("\t", " ").replace("  ", " ")


class ESnliVe(Task):
    name = "esnlive"
    kind_of_answer = "yes, no or maybe"

    def fits(self, example: Example) -> bool:
        return super().fits(example) and not _QUESTION.search(example.question)

    def text(self, example: Example) -> str:
        return squeeze(example.question)

    def frame(self, text: str) -> str:
        return f' does the image describe " {text} "?'

    def candidates(self, example: Example) -> Sequence[str]:
        return tuple(_WORDS)

    def spoken(self, answer: str) -> str:
        return _WORDS.get(answer, answer)

    def meant(self, words: str) -> str:
        return LABELS.get(words, words)

    def taught(self, explanation: str) -> str:
        return squeeze(super().taught(explanation)).lower()
