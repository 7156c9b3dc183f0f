"""Answers that name several choices, and choices that speak of the others."""

import re
from collections.abc import Sequence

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
    longest_first = sorted(filter(None, choices), key=len, reverse=True)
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


def movable(choices: Sequence[str]) -> list[range]:
    """The stretches within which choices can change places, and still mean the same.

    "All of the above" stays where it is, with the same choices above it. "A and B" pins them all.
    """
    if any(map(_BY_LABEL.fullmatch, choices)):
        return []
    fixed = [place for place, choice in enumerate(choices) if _OF_THE_REST.fullmatch(choice)]
    bounds = zip([-1, *fixed], [*fixed, len(choices)], strict=True)
    return [range(after + 1, before) for after, before in bounds]
