"""Divides a model's or a person's whole reply into its answer and its reason."""

import re

from ofax.tasks.base import BECAUSE

_ANSWER = re.compile(r"<(answer|conclusion)>(.*?)</\1>", re.IGNORECASE | re.DOTALL)
_THOUGHT = re.compile(r"<(think|thinking|reasoning)>(.*?)</\1>", re.IGNORECASE | re.DOTALL)
_NOT_ABBREVIATED = r"(?<!\b\w)(?<!\b(?:Mr|Ms|Dr|St|Mt|vs))(?<!\bMrs)"
_NEXT_SENTENCE = re.compile(rf"(?:{_NOT_ABBREVIATED}|(?<=\d))[.!]\s+(?=[A-Z])|\s*\n\s*")
_LEAD_IN = re.compile(
    r"(?:[\s.!]*[,;:.!(\n\u2013\u2014]|\s+-)\s*"
    r"(?:(?:and )?(?:this|that|it)(?: is|['\u2019]s)\s+)?$",
    re.IGNORECASE,
)
_SHORT_ANSWER_WORDS = 3


def is_tagged(reply: str) -> bool:
    return bool(_ANSWER.search(reply) or _THOUGHT.search(reply))


def divide(reply: str) -> tuple[str, str]:
    """By its tags, as reasoning models write them, or else at its first "because"."""
    thought = _THOUGHT.search(reply)
    reasoning = " ".join(thought[2].split()) if thought else ""
    if tagged := _ANSWER.search(reply):
        return tagged[2].strip(), reasoning
    answer, reason = _at_because(_THOUGHT.sub("", reply).strip() if thought else reply)
    return answer, reason or reasoning


def _at_because(reply: str) -> tuple[str, str]:
    """The answer ends there, or with the first sentence if that comes sooner."""
    head, *rest = BECAUSE.split(reply, 1)
    if not head.strip(", \n"):
        return reply, ""
    if not rest:
        return _at_second_sentence(reply)
    answer, reason = _LEAD_IN.sub("", head).strip(), rest[0]
    if head.rstrip().endswith("("):
        reason = re.sub(r"\)\.?\s*$", "", reason)
    if later := _NEXT_SENTENCE.search(answer):  # "Navy. The ball is dark because ..."
        return answer[: later.start()].rstrip("."), reply.strip()[later.end() :]
    return answer, reason


def _at_second_sentence(reply: str) -> tuple[str, str]:
    """Only after a short first one. A caption of several sentences is all answer."""
    text = reply.strip()
    later = _NEXT_SENTENCE.search(text)
    if later and "\n" not in later[0] and len(text[: later.start()].split()) <= _SHORT_ANSWER_WORDS:
        return text[: later.start()], text[later.end() :]
    return reply, ""
