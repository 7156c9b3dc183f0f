"""Reads a reply that ofax did not teach: in a chat to train on, a table to score, or from a hosted
model.
"""

import re

from ofax.replies import FORMATS
from ofax.replies.base import Reading

_ANSWER = re.compile(r"<(answer|conclusion)>(.*?)</\1>", re.IGNORECASE | re.DOTALL)
_THOUGHT = re.compile(r"<(think|thinking|reasoning)>(.*?)(?:</\1>|$)", re.IGNORECASE | re.DOTALL)
_NOT_ABBREVIATED = r"(?<!\b\w)(?<!\b(?:Mr|Ms|Dr|St|Mt|vs))(?<!\bMrs)"
_NEXT_SENTENCE = re.compile(rf"(?:{_NOT_ABBREVIATED}|(?<=\d))[.!]\s+(?=[A-Z])|\s*\n\s*")
_LEAD_IN = re.compile(
    r"(?:[\s.!]*[,;:.!(\n\u2013\u2014]|\s+-)\s*"
    r"(?:(?:and )?(?:this|that|it)(?: is|['\u2019]s)\s*)?$",
    re.IGNORECASE,
)
_SHORT_ANSWER_WORDS = 3
_MARK = "\ue000"


def is_tagged(reply: str) -> bool:
    return bool(_ANSWER.search(reply) or _THOUGHT.search(reply))


def read_any(reply: str) -> Reading:
    """By its tags, as reasoning models write them, or else by a format's link."""
    thought = _THOUGHT.search(reply)
    reasoning = " ".join(thought[2].split()) if thought else ""
    if tagged := _ANSWER.search(reply):
        return Reading(tagged[2].strip(), reasoning)
    answer, reason = _by_link(_THOUGHT.sub("", reply).replace("**", "").strip())
    return Reading(answer, reason or reasoning)


def find_answer(reply: str) -> tuple[int, int]:
    """Where its answer starts and ends. The same words may also stand in a thought or a reason, so
    it is the place at which a change to them changes the answer.
    """
    answer = read_any(reply).answer
    spelt = re.compile(r"\**".join(map(re.escape, answer)) or "(?!)")
    for found in spelt.finditer(reply):
        if _MARK in read_any(reply[: found.start()] + _MARK + reply[found.start() :]).answer:
            return found.span()
    return 0, 0


def _by_link(reply: str) -> Reading:
    for form in sorted(FORMATS.values(), key=lambda form: form.answer_leads):
        answer, reason = form.read(reply)
        if answer.strip(",") and answer != reply:
            return _tidied(reply, answer, reason) if form.answer_leads else Reading(answer, reason)
    return _at_second_sentence(reply)


def _tidied(reply: str, head: str, reason: str) -> Reading:
    """The answer ends before its link, or with the first sentence if that comes sooner."""
    answer = _LEAD_IN.sub("", head).strip()
    if head.endswith("("):
        reason = re.sub(r"\)\.?$", "", reason)
    if later := _NEXT_SENTENCE.search(answer):  # "Navy. The ball is dark because ..."
        return Reading(answer[: later.start()].rstrip("."), reply[later.end() :])
    return Reading(answer, reason)


def _at_second_sentence(reply: str) -> Reading:
    """Only after a short first one. A caption of several sentences is all answer."""
    later = _NEXT_SENTENCE.search(reply)
    first = reply[: later.start()] if later else reply
    if later and "\n" not in later[0] and len(first.split()) <= _SHORT_ANSWER_WORDS:
        return Reading(first, reply[later.end() :])
    return Reading(reply, "")
