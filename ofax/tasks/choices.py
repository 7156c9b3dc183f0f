"""Answers that name choices by letter or name several, and choices that speak of the others."""

import re
from collections.abc import Sequence

from ofax.tasks.sameness import same_answer

LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_APART = re.compile(r"[a-z](?:(?:[\s,;|&+/]|\band\b)+[a-z]\b)+", re.IGNORECASE)
_LISTED = re.compile(r"(?:^|[,;\n] ?)([A-Z])[.:](?=\s|[a-z]{2})|(?<!\S)([A-Za-z])\)\s")
_MENTIONED = re.compile(r"[(\[]([A-Z])[)\]]|\b(?i:option|choice) ([A-Z])\b")
_DENIAL = re.compile(
    r"(?i)\b(?:not|neither|nor|except) (?:[(\[]|option |choice )|[)\]] is (?:not|wrong)"
)
_SEPARATOR = r"(?:\s*[,;|]\s*(?:and\s+)?|\s+and\s+)"
_LABEL = r"\(?(?:[a-h]|[1-9]|i{1,3}|iv)\)?"
_BY_LABEL = re.compile(
    rf"(?:(?:both|only|either|neither|options?|choices?)\s+)*{_LABEL}"
    rf"(?:(?:,?\s+(?:and|or|nor|&)\s+|\s*[,+]\s*){_LABEL})+(?:\s+\w+){{0,3}}\.?"
    r"|.*\b(?:former|latter|(?:first|second|last) (?:two|option|choice|answer)s?)\b.*",
    re.IGNORECASE,
)
_OF_THE_REST = re.compile(
    r"(?:all|none|both|neither|any|either|others?|more than one)(?: (?:of|are|is|the) .*)?\.?"
    r"|.*\b(?:the above|these options|these choices)\b.*|(?:all|none) (?:above|below)\.?",
    re.IGNORECASE,
)


def naming(choices: Sequence[str]) -> str:
    return ", ".join(choices)


def choices_named(answer: str, choices: Sequence[str]) -> list[str]:
    """Those that an answer lists, in the order of `choices`. Empty unless it is such a list."""
    mentioned = (choice for choice in choices if choice and choice.lower() in answer.lower())
    longest_first = sorted(mentioned, key=len, reverse=True)
    found = set()
    rest = answer
    while choice := next((each for each in longest_first if _starts_with(rest, each)), None):
        found.add(choice)
        rest = rest[len(choice) :]
        if not rest:
            return [each for each in dict.fromkeys(choices) if each in found]
        rest = re.sub(f"^{_SEPARATOR}", "", rest)
    return []


def _starts_with(text: str, choice: str) -> bool:
    is_spelt = text[: len(choice)].lower() == choice.lower()
    return is_spelt and bool(re.match(f"$|{_SEPARATOR}", text[len(choice) :]))


def by_letters(text: str, places: Sequence[str]) -> str | None:
    """The one answer that names the choices of B, AC or "A, C". A blank choice has its place."""
    if _APART.fullmatch(text) or LETTER.fullmatch(text):
        letters = re.findall(r"\b[A-Z]\b", text.upper())
    elif re.fullmatch("[A-Z]+", text) and list(text) == sorted(text):  # Or it may be a word.
        letters = list(text)
    else:
        return None
    wanted = sorted({ord(letter) - ord("A") for letter in letters})
    if len(wanted) < len(letters) or not all(p < len(places) and places[p] for p in wanted):
        return None
    return naming([places[place] for place in wanted])


def label_in(reply: str) -> str:
    """The letter in "(B) pink", "B. pink", "it is (B)" or "option B". Any other reply is left."""
    if _LISTED.match(reply):
        found = _LISTED.findall(reply)
    else:
        found = [] if _DENIAL.search(reply) else _MENTIONED.findall(reply)
    letters = {"".join(groups).upper() for groups in found}
    return letters.pop() if len(letters) == 1 else reply


def choice_by_letter(answer: str, places: Sequence[str]) -> str:
    """The choice that an answer names by its letter, unless it is a choice's own text."""
    named = by_letters(label_in(answer).removesuffix("."), places)
    if not named or any(same_answer(answer, choice) for choice in places):
        return answer
    is_an_initial = _LISTED.match(answer) and any(map(_LISTED.match, places))  # As in E. coli.
    rest = answer.partition(" ")[2]
    says_another = any(same_answer(rest, choice) for choice in places if choice != named)
    return answer if is_an_initial or says_another else named


def movable(choices: Sequence[str]) -> list[range]:
    """The stretches within which choices can change places, and still mean the same.

    "All of the above" stays where it is, with the same choices above it. "A and B" pins them all.
    """
    if any(map(_BY_LABEL.fullmatch, choices)):
        return []
    fixed = [place for place, choice in enumerate(choices) if _OF_THE_REST.fullmatch(choice)]
    bounds = zip([-1, *fixed], [*fixed, len(choices)], strict=True)
    return [range(after + 1, before) for after, before in bounds]
