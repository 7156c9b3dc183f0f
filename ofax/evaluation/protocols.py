"""The published ways of scoring, which give different numbers for the same predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

from ofax.evaluation.rows import Row, by_task

_UNTAUGHT = 0.1


@dataclass(frozen=True)
class Protocol:
    name: str
    accuracy: str = "soft"
    """Which of `ACCURACIES` is reported as the accuracy."""
    filter: str = "any"
    """The one by which a row must be right for its explanation to count in the filtered view."""
    right: str = "any"
    """The one by which it counts as right elsewhere: in the scaled view, and for confidence."""
    ptb: bool = True
    """Whether n-gram metrics see PTB tokens, or the text as it is, split at spaces."""
    nlxgpt_rules: bool = False
    """The explanation follows the last "because", and a free-text VCR answer is right at a
    BERTScore of 92."""


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("ofax"),
        Protocol("lenient", accuracy="lenient", filter="lenient", right="lenient"),
        Protocol("paper", ptb=False),
        Protocol("evil", ptb=False),
        Protocol("nlxgpt", accuracy="any", filter="majority", nlxgpt_rules=True),
    )
}


def any_untuned(rows: Sequence[Row]) -> bool:
    """Whether a model has answered a task that it was not tuned on.

    Other programs' results do not say. But the published tasks teach answers in small letters and
    without a full stop, so a model that often writes them otherwise has not been taught.
    """
    for own in by_task(rows).values():
        if any(row.said.untuned for row in own):
            return True
        if own[0].rules.published and sum(map(_is_untaught, own)) > _UNTAUGHT * len(own):
            return True
    return False


def _is_untaught(row: Row) -> bool:
    answer = row.said.answer
    is_offered = answer in row.example.answers or answer in row.example.choices
    return answer != answer.lower().removesuffix(".") and not is_offered
