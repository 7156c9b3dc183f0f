"""The forms in which a model can be taught to reply. `forgiving` reads any other model's text."""

from ofax.errors import OfaxError
from ofax.records import Evidence, Target
from ofax.replies.answer_first import AnswerFirst
from ofax.replies.base import ReplyFormat
from ofax.replies.reason_first import ReasonFirst

__all__ = [
    "ANSWER_FIRST",
    "FORMATS",
    "REASON_FIRST",
    "ReplyFormat",
    "boxes_in_words",
    "get_format",
    "in_words",
]

ANSWER_FIRST = AnswerFirst()
REASON_FIRST = ReasonFirst()

FORMATS: dict[str, ReplyFormat] = {each.name: each for each in (ANSWER_FIRST, REASON_FIRST)}


def get_format(name: str) -> ReplyFormat:
    if name not in FORMATS:
        raise OfaxError(f"There is no reply format {name!r}. Choose from {', '.join(FORMATS)}.")
    return FORMATS[name]


def in_words(answer: str, explanation: str, choice: str | None = None) -> str:
    """A reply as people are shown it, whichever order the model gave it in."""
    named = f"{answer} ({choice})" if choice else answer
    return ANSWER_FIRST.write(Target(named, explanation))


def boxes_in_words(evidence: Evidence) -> str:
    """As people are shown them, in whole pixels."""
    spelt = (
        f"{phrase} {' '.join(str(list(map(round, box))) for box in own)}"
        for phrase, own in evidence.items()
    )
    return "; ".join(spelt) or "nothing to point at"
