"""Reads a reply that ofax did not teach: in a chat to train on, in a table to score, or from a
model that was not tuned.
"""

import json
import re
from contextlib import suppress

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
_BOLD = re.compile(r"(?<!\w)\*\*|\*\*(?!\w)")
_BOXED = re.compile(r"\${0,2}\\boxed\{(?:\\text\{([^{}]*)\}|([^{}]*))\}\${0,2}")
_LABELLED = re.compile(r"(?im)(?:^|(?<=[.!] ))(?:(?:final|correct) )?answer ?:")
_THEREFORE = r"(?P<therefore>\b(?:so|therefore|thus|hence),? )?"
_NAMING_THE_ANSWER = r"(?:(?:the|my) )?(?:(?:final|correct|right|best) )?answer(?: is\b| ?:)"
_REASONS = ("explanation", "reason", "reasoning", "rationale")
_NAMING_THE_REASON = re.compile(rf"(?i)^(?:{'|'.join(_REASONS)}) ?:\s?")
_NOT_ABBREVIATED = r"(?<!\b\w)(?<!\b(?:Mr|Ms|Dr|St|Mt|Jr|vs))(?<!\b(?:Mrs|Gen))(?<!\bProf)"
_NEXT_SENTENCE = re.compile(rf"(?:{_NOT_ABBREVIATED}|(?<=\d))[.!]\s(?=[A-Z])|\n")
_YES_OR_NO = re.compile(r"(?i)(yes|no)(?:[,;:.!]\s|\n| ?[\u2013\u2014] ?| - )(?=\S)")
_THEN_A_SENTENCE = re.compile(
    r"([^\n:]{1,40}?)"
    r"(?:(?:(?<=^[A-H])\. |\n| - | ?\u2014 ?| \u2013 )(?=(?:\S+ ){3}.*\.$)|, since )"
)
"""A letter or a few words, and a pause. A list, or the lines of a sign, end without a full stop."""
_PAUSES = " \n,;:.!(\u2013\u2014"
_THAT_IS = re.compile(
    r"(?i)(?<=[,;:.!(\n\u2013\u2014-]) ?(?:and )?(?:this|that|it)(?: is|['\u2019]s)$"
)
_SHORT_ANSWER_WORDS = 3
_MARK = "\ue000"
_PLACES_TRIED = 16


def is_tagged(reply: str) -> bool:
    return bool(_ANSWER.search(reply) or _THOUGHT.search(reply))


def without_thoughts(reply: str) -> str:
    return _THOUGHT.sub("", reply)


def read_any(reply: str) -> Reading:
    """By its tags, as reasoning models write them, or else by its words."""
    thought = _THOUGHT.search(reply)
    reasoning = " ".join((thought[1] or thought[2] or "").split()) if thought else ""
    text = _BOLD.sub("", without_thoughts(reply))
    text = re.sub(r"\s+", lambda gap: "\n" if "\n" in gap[0] else " ", text).strip()
    boxed = ["".join(groups) for groups in _BOXED.findall(text)]
    text = _BOXED.sub(lambda found: found[1] or found[2], text)
    if tagged := _ANSWER.search(text):
        return Reading(tagged[1].strip(), reasoning or _ANSWER.sub("", text).strip())
    answer, reason = _as_object(text) or _concluded(text) or _leading(text)
    if boxed and answer != boxed[-1]:
        return Reading(boxed[-1], text)
    return Reading(answer, _NAMING_THE_REASON.sub("", reason) or reasoning)


def find_answer(reply: str) -> tuple[int, int]:
    """Where its answer starts and ends. The same words may also stand in a thought or a reason, so
    it is the place at which a change to them changes the answer.
    """
    letters = "".join(read_any(reply).answer.split())
    spaced = r"[\s*]*".join(map(re.escape, letters)) or "(?!)"
    spelt = re.compile(f"(?<![A-Za-z]){spaced}(?![A-Za-z])")
    thought = _THOUGHT.match(reply.lstrip())
    places = list(spelt.finditer(reply, thought.end() if thought else 0))
    for found in places[:_PLACES_TRIED] + places[_PLACES_TRIED:][-_PLACES_TRIED:]:
        marked = reply[: found.end()] + _MARK + reply[found.end() :]
        if _MARK in read_any(marked).answer:
            return found.span()
    return 0, 0


def _is_short(answer: str) -> bool:
    return len(answer.split()) <= _SHORT_ANSWER_WORDS


def _as_object(reply: str) -> Reading | None:
    """JSON with the key "answer", perhaps in a Markdown fence."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        fields = json.loads(reply.removeprefix("```json").strip("`"), parse_float=str)
        answer = fields["answer"]
        reason = next((fields[name] for name in _REASONS if name in fields), "")
        if isinstance(answer, str | int) and isinstance(reason, str):
            return Reading(str(answer), reason)
    return None


def _concluded(reply: str) -> Reading | None:
    """At a label "Answer:", or else at the last words that announce the answer."""
    if labels := list(_LABELLED.finditer(reply)):
        return _after(labels[-1], reply)
    links = [re.escape(form.link) for form in FORMATS.values() if not form.answer_leads]
    announcing = rf"(?i){_THEREFORE}\b(?:{'|'.join([_NAMING_THE_ANSWER, *links])})"
    marks = list(re.finditer(announcing, reply))
    if not marks:
        return None
    before = reply[: marks[-1].start()]
    concluded = _after(marks[-1], reply)
    if marks[-1]["therefore"] or not before:
        return concluded
    led = _leading(before + "x")
    starts_a_sentence = before.rstrip(" ").endswith((".", "!", "\n"))
    is_reason = (  # As in "yes because the answer is on the sign".
        led.answer.lower() in ("yes", "no")
        or not starts_a_sentence
        or (_is_short(led.answer) and not _is_short(concluded.answer))
    )
    return None if led.reason and is_reason else concluded


def _after(mark: re.Match[str], reply: str) -> Reading:
    before = reply[: mark.start()].strip(", \n")
    rest = reply[mark.end() :].lstrip(": \n")
    answer, after = _at_link(rest) or _before_a_sentence(rest) or _first_sentence(rest)
    reason = f"{before} {_NAMING_THE_REASON.sub('', after)}"
    return Reading(answer.removesuffix("."), reason.strip())


def _leading(reply: str) -> Reading:
    linked = _at_link(reply)
    if (opening := _YES_OR_NO.match(reply)) and not (linked and linked.answer == opening[1]):
        return Reading(opening[1], reply[opening.end() :])
    return linked or _before_a_sentence(reply) or _at_second_sentence(reply)


def _before_a_sentence(reply: str) -> Reading | None:
    lead = _THEN_A_SENTENCE.match(reply)
    if not lead or not _is_short(lead[1]):
        return None
    return Reading(lead[1].removesuffix("."), reply[lead.end() :])


def _at_link(reply: str) -> Reading | None:
    """The answer ends before a word such as "because", or with its sentence if that is sooner."""
    readings = (form.read(reply) for form in FORMATS.values() if form.answer_leads)
    head, reason = min(readings, key=lambda reading: len(reading.answer))
    if head == reply or not head.strip(","):
        return None
    answer = _THAT_IS.sub("", head).removesuffix(" -").rstrip(_PAUSES)
    if " " in _first_sentence(answer).reason:  # As in "Navy. It is dark because ...".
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
    if is_named or (has_stop and first.reason and _is_short(first.answer)):
        return first
    return Reading(reply, "")
