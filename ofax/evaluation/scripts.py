"""Tokens for texts that the English tools cannot divide."""

from collections.abc import Iterable

import regex

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_TOKEN = regex.compile(rf"(?V1)(?=[{_UNSPACED}\p{{So}}])\X|[\w--[{_UNSPACED}]]+")
_NOT_LATIN = regex.compile(r"(?V1)[\p{L}--\p{Latin}]")


def needs_unicode_tokens(references: Iterable[str]) -> bool:
    """Whether one is mostly in another script than the Latin, or has no Latin word at all."""
    return any(
        len(_NOT_LATIN.findall(text)) >= len(regex.findall(r"[\p{Latin}0-9]", text))
        for text in references
        if text
    )


def unicode_tokens(text: str) -> str:
    """Lower-cased words without punctuation. In a script without spaces, each character is one."""
    return " ".join(_TOKEN.findall(text.lower())) or text
