"""The published ways of scoring, which give different numbers for the same predictions."""

from dataclasses import dataclass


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
