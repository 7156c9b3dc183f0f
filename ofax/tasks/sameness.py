"""Whether two answers are the same. Every command that asks this comes here.

Answers are compared in ever coarser forms. A sign, a comparison or a decimal mark counts in all.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

import regex

from ofax.tasks.spelling import TRUTHS, as_any_program_writes, variant_key, visible

_remembered = functools.lru_cache(1 << 16)
_BESIDE_A_NUMBER = re.compile(r"(?<=\d) (?=[^\W\d]|[%°])|(?<=[<>=≤≥]) (?=[-+\d])")
_UNIT = re.compile(r"\d\s?([^\W\d_]{1,3})\b")
_DECIMAL = re.compile(r"(?<![\w.,])(\d*)([.,])(?!\d{3}\b)(\d+)(?![.,]?\d)")
"""With three digits, the mark may divide thousands."""
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_TOKEN = regex.compile(
    r"(?:(?<![\p{L}\d])[-.,]{1,2})?\d+(?:(?:[-.,:/]|e[-+]?)\d+)*['\"]?"  # A number, and its marks.
    r"|^a[.):](?= )"  # A choice's letter, and no article.
    r"|[\p{L}\p{M}]+"
    r"|(?<=\w)[-#](?![\w-])"  # As in the blood group A-, or the note C#.
    r"|(?<![\w-])-(?=[\p{L}\p{Sc}])|(?<=\w)\*+(?=\w)"  # As in -x, -$5 and x*y.
    r"|!=|[%^\u2032\u2033\p{No}\p{Sm}\p{Sc}\p{So}]"
)
_QUOTED = re.compile(r"^(['\"])(.*)\1$")
_WITHIN_A_WORD = re.compile(r"(?<!\d)['\u2019]|['\u2019](?=s\b)|(?<=[^\W\d])\.(?=[^\W\d])")
_ARTICLES = ("a", "an", "the")
_NUMBERS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_DIGITS = {"none": "0", **{word: str(value) for value, word in enumerate(_NUMBERS)}}


def same_answer(
    said: str,
    gold: str,
    choices: Collection[str] = (),
    told_apart: Collection[str] = (),
    *,
    lenient: bool = False,
) -> bool:
    """A difference counts if it tells two `choices` apart, or two of the task's answers, as
    `told_apart_by_case` finds them.
    """
    forms: list[Callable[[str], str]] = [_seen, _written, _as_variant]
    if _uncased(gold) not in told_apart and not _differ_in_more_than_case(said, gold):
        forms += [_uncased, words_of] if lenient else [_uncased]
    for form in forms:
        if form(said) and form(said) == form(gold):
            return form is _seen or not any(form(c) == form(said) for c in choices if c != gold)
    return False


def told_apart_by_case(answers: Iterable[str]) -> frozenset[str]:
    """Of a task that has both CO and Co, say. Yes and yes are only variants of one word."""
    variants = defaultdict(set)
    for answer in set(answers):
        variants[_uncased(answer)].add(_as_variant(answer))
    return frozenset(key for key, own in variants.items() if len(own) > 1)


_seen = _remembered(visible)


@_remembered
def _written(answer: str) -> str:
    """Without a final full stop, and however a program or a person writes a value."""
    text = _seen(answer).replace("\u2212", "-").replace("\u2013", "-")
    text = as_any_program_writes(text.rstrip(".。 ") or text)
    return _BESIDE_A_NUMBER.sub("", TRUTHS.get(text, text))


@_remembered
def _as_variant(answer: str) -> str:
    return variant_key(_written(answer))


@_remembered
def _uncased(answer: str) -> str:
    return _DECIMAL.sub(_shortest, visible(_written(answer).lower()).casefold())


def _shortest(number: re.Match[str]) -> str:
    whole, mark, fraction = number.groups()
    fraction = fraction.rstrip("0")
    return (whole or "0") + (mark + fraction if fraction else "")


@_remembered
def words_of(answer: str) -> str:
    """Without punctuation and articles, with digits for small numbers, and with decimal points."""
    text = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), _uncased(answer))
    text = _DECIMAL.sub(r"\1.\3", text)
    tokens = _TOKEN.findall(_WITHIN_A_WORD.sub("", _QUOTED.sub(r"\2", text)))
    # An article at the end is none, as in "vitamin A". Nor is one before a sign.
    kept = (
        token
        for token, following in zip(tokens, [*tokens[1:], ""], strict=False)
        if token not in _ARTICLES or not following[-1:].isalnum()
    )
    return " ".join(as_any_program_writes(_DIGITS.get(token, token)) for token in kept)


def _differ_in_more_than_case(first: str, second: str) -> bool:
    """As 5 MW and 5 mW do, though writing all in small letters is only a habit. And as Maße and
    Masse do, for only capitals spell ß as SS.
    """
    units = zip(_UNIT.findall(first), _UNIT.findall(second), strict=False)
    if any(_are_other_units(*pair) for pair in units):
        return True
    in_capitals = first.isupper() or second.isupper()
    return not in_capitals and first.lower().count("ß") != second.lower().count("ß")


def _are_other_units(one: str, other: str) -> bool:
    """Case tells milli from mega, pico from peta, and bits from bytes."""
    if one.islower() or other.islower():
        return False
    return {one[0], other[0]} in ({"m", "M"}, {"p", "P"}) or {one[-1], other[-1]} == {"b", "B"}
