"""Reads a reply that ofax did not teach: in a chat to train on, in a table to score, or from a
model that was not tuned.
"""

import re

from ofax.replies import FORMATS
from ofax.replies.base import Reading

_FLAGS = re.IGNORECASE | re.DOTALL
_ANSWER = re.compile(r"<(?:answer|conclusion)>(.*?)(?:</(?:answer|conclusion)>|$)", _FLAGS)
_THINK = "(?:think|thinking|reasoning)>"
_THOUGHT = re.compile(
    rf"<{_THINK}(.*?)(?:</{_THINK}|$)"
    rf"|\A((?:(?!<{_THINK}).)*?)</{_THINK}",  # A chat template may have opened it in the prompt.
    _FLAGS,
)
_BOXED = re.compile(r"\$*\\boxed\{(?:\\text\{([^{}]*)\}|([^{}]*))\}\$*")
_THEREFORE = r"(?:\b(?:so|therefore|thus|hence),?\s+)?"
_NAMING_THE_ANSWER = r"(?:(?:the|my) )?(?:(?:final|correct|right|best) )?answer(?: is\b|\s*:)"
_NAMING_THE_REASON = re.compile(r"^(?:explanation|reason(?:ing)?|rationale)\s*:\s*", re.IGNORECASE)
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
    """By its tags, as reasoning models write them, or else by its words."""
    thought = _THOUGHT.search(reply)
    reasoning = " ".join((thought[1] or thought[2] or "").split()) if thought else ""
    text = _THOUGHT.sub("", reply).replace("**", "")
    text = _BOXED.sub(lambda boxed: boxed[1] or boxed[2], text).strip()
    if tagged := _ANSWER.search(text):
        return Reading(tagged[1].strip(), reasoning or _ANSWER.sub("", text).strip())
    answer, reason = _concluded(text) or _at_link(text) or _at_second_sentence(text)
    return Reading(answer, _NAMING_THE_REASON.sub("", reason) or reasoning)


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


def _concluded(reply: str) -> Reading | None:
    """At the last words that announce the answer, unless they are part of a reason for it."""
    links = [re.escape(form.link) for form in FORMATS.values() if not form.answer_leads]
    marks = list(
        re.finditer(rf"(?i){_THEREFORE}\b(?:{'|'.join([_NAMING_THE_ANSWER, *links])})", reply)
    )
    if not marks:
        return None
    before = reply[: marks[-1].start()].strip(", \n")
    led = _at_link(f"{before} x") if before else None
    if led and (len(led.answer.split()) < _SHORT_ANSWER_WORDS or led.reason == "x"):
        return None
    rest = reply[marks[-1].end() :].lstrip(": \n")
    answer, after = _at_link(rest) or _first_sentence(rest)
    return Reading(
        answer.removesuffix("."), f"{before} {_NAMING_THE_REASON.sub('', after)}".strip()
    )


def _at_link(reply: str) -> Reading | None:
    """The answer ends before a word such as "because", or with its sentence if that is sooner."""
    readings = (form.read(reply) for form in FORMATS.values() if form.answer_leads)
    head, reason = min(readings, key=lambda reading: len(reading.answer))
    if head == reply or not head.strip(","):
        return None
    answer = _LEAD_IN.sub("", head).strip()
    if _NEXT_SENTENCE.search(answer):  # "Navy. The ball is dark because ..."
        return _first_sentence(reply)
    return Reading(answer, re.sub(r"\)\.?$", "", reason) if head.endswith("(") else reason)


def _first_sentence(reply: str) -> Reading:
    later = _NEXT_SENTENCE.search(reply)
    if not later:
        return Reading(reply, "")
    return Reading(reply[: later.start()].rstrip("."), reply[later.end() :])


def _at_second_sentence(reply: str) -> Reading:
    """Only after a short first one. A caption of several sentences, or a list, is all answer."""
    first = _first_sentence(reply)
    has_stop = reply[len(first.answer) :].startswith((".", "!"))
    is_named = _NAMING_THE_REASON.match(first.reason)
    if is_named or (has_stop and first.reason and len(first.answer.split()) <= _SHORT_ANSWER_WORDS):
        return first
    return Reading(reply, "")
