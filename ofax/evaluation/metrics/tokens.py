"""The tokens that n-gram metrics count."""

from typing import NamedTuple

import regex

from ofax.evaluation.metrics.base import Corpus, Unreadable
from ofax.evaluation.metrics.java import ptb_tokenize

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_TOKEN = regex.compile(rf"(?V1)(?=[{_UNSPACED}\p{{So}}])\X|[\w--[{_UNSPACED}]]+")
_NOT_LATIN = regex.compile(r"(?V1)[\p{L}--\p{Latin}]")
_SAMPLED_TEXTS = 100
_CLEAR_LEAD = 8
_CLEAR_SHARE = 0.05
"""By how much another language's log-likelihood must lead that of English."""


class Tokens(NamedTuple):
    """Each text's tokens, with spaces between them."""

    explanations: list[str]
    references: list[list[str]]


def tokens_of(corpus: Corpus) -> Tokens:
    return corpus.shared.get(_tokenise, corpus)


def english_tokens_of(corpus: Corpus) -> Tokens:
    if goes_by_character(corpus) or _is_in_another_language(corpus):
        raise Unreadable("it reads only English.")
    return tokens_of(corpus)


def _is_in_another_language(corpus: Corpus) -> bool:
    """Only if that is clear. A few words, or a field's Latin terms, pass for English."""
    if corpus.rows[0].rules.published:
        return False
    import py3langid

    texts = list(dict.fromkeys(corpus.every_reference))
    sample = texts[:: -(-len(texts) // _SAMPLED_TEXTS)]
    scores = dict(py3langid.rank("\n".join(text[:500] for text in sample)))
    lead = max(scores.values()) - scores["en"]
    return lead > max(_CLEAR_LEAD, _CLEAR_SHARE * abs(scores["en"]))


def _tokenise(corpus: Corpus) -> Tokens:
    texts = [*corpus.explanations, *corpus.every_reference]
    if goes_by_character(corpus):
        texts = list(map(unicode_tokens, texts))
    elif corpus.ptb:
        texts = corpus.kept.get("PTB tokens", texts, ptb_tokenize)
    waiting = iter(texts)
    explanations = [next(waiting) for _ in corpus.rows]
    return Tokens(explanations, [[next(waiting) for _ in own] for own in corpus.references])


def goes_by_character(corpus: Corpus) -> bool:
    """Whether a reference is mostly in another script than the Latin, or has no Latin word."""
    return not corpus.rows[0].rules.published and any(
        len(_NOT_LATIN.findall(text)) >= len(regex.findall(r"[\p{Latin}0-9]", text))
        for text in corpus.every_reference
        if text
    )


def unicode_tokens(text: str) -> str:
    """Lower-cased words without punctuation. In a script without spaces, each character is one."""
    return " ".join(_TOKEN.findall(text.lower())) or text
