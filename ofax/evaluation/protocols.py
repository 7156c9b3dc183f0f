"""The published ways of scoring, which give different numbers for the same predictions."""

from collections.abc import Collection
from dataclasses import dataclass

from ofax.errors import OfaxError


@dataclass(frozen=True)
class Protocol:
    name: str
    accuracy: str
    """Which of `ACCURACIES` is reported as the accuracy."""
    filter: str
    """The one by which a row must be right for its explanation to count in the filtered view."""
    ptb: bool
    """Whether n-gram metrics see PTB tokens, or the text as it is, split at spaces."""
    nlxgpt_rules: bool = False
    """The explanation follows the last "because", and a free-text VCR answer is right at a
    BERTScore of 92."""


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("ofax", accuracy="soft", filter="any", ptb=True),
        Protocol("paper", accuracy="soft", filter="any", ptb=False),
        Protocol("evil", accuracy="soft", filter="any", ptb=False),
        Protocol("nlxgpt", accuracy="any", filter="majority", ptb=True, nlxgpt_rules=True),
    )
}

METRICS = {
    "bleu1": "BLEU-1",
    "bleu2": "BLEU-2",
    "bleu3": "BLEU-3",
    "bleu4": "BLEU-4",
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "cider": "CIDEr",
    "spice": "SPICE",
    "bertscore": "BERTScore",
}
VIEWS = ("filtered", "unfiltered", "scaled")


def get_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise OfaxError(f"There is no protocol {name!r}. Choose from {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]


@dataclass(frozen=True)
class Scoring:
    """All that a user chooses about how predictions are scored."""

    protocol: str = "ofax"
    metrics: Collection[str] = tuple(METRICS)
    bertscore_model: str | None = None

    @classmethod
    def of(
        cls, protocol: str | None, metrics: Collection[str] | None, bertscore_model: str | None
    ) -> "Scoring":
        """From a caller's choices, checked before any work is done. None is the default."""
        names = tuple(METRICS if metrics is None else metrics)
        if isinstance(metrics, str) or set(names) - set(METRICS):
            raise OfaxError(f"The metrics must be a list of some of {', '.join(METRICS)}.")
        return cls(get_protocol(protocol or cls.protocol).name, names, bertscore_model)
