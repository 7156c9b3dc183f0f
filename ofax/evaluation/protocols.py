"""The published ways of scoring, which give different numbers for the same predictions."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from ofax.errors import OfaxError
from ofax.measures import Function, OwnMeasure, own_measure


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
        Protocol("lenient", accuracy="lenient", filter="lenient", ptb=True),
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
JUDGE = "judge"
VIEWS = ("filtered", "unfiltered", "scaled")

NOT_ASKED = "It was not asked for."
NO_EXPLANATIONS = "The rows hold no explanations."
NO_REFERENCES = "No column holds references. If one does, name it: --column explanation=NAME."
"""Two reasons to withhold a view that do not bind a user's own metric."""


def get_protocol(name: str) -> Protocol:
    if name not in PROTOCOLS:
        raise OfaxError(f"There is no protocol {name!r}. Choose from {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name]


Metrics = Iterable[str | Function]


@dataclass(frozen=True)
class Scoring:
    """All that a user chooses about how predictions are scored."""

    protocol: str = "ofax"
    metrics: Collection[str] = tuple(METRICS)
    bertscore_model: str | None = None
    own: Sequence[OwnMeasure] = ()
    by: Sequence[str] = ()
    """The user's columns by which to slice the figures."""
    target_accuracy: float | None = None
    min_confidence: float | None = None
    judge: str | None = None
    """The model behind the measure `judge`."""

    @classmethod
    def of(
        cls,
        protocol: str | None,
        metrics: Metrics | None,
        bertscore_model: str | None,
        judge: str | os.PathLike[str] | None = None,
    ) -> "Scoring":
        """From a caller's choices, checked before any work is done. None is the default."""
        if isinstance(metrics, str) or callable(metrics):
            raise OfaxError("The metrics must be a list, also if there is only one.")
        names = []
        own: dict[str, OwnMeasure] = {}
        for metric in METRICS if metrics is None else metrics:
            measure = own_measure(metric, own)
            if measure:
                _check_own(measure, [each.label for each in own.values()])
                own[measure.name] = measure
            elif metric in METRICS:
                names.append(str(metric))
            elif metric == JUDGE:
                if not judge:
                    raise OfaxError("The metric judge needs a model. Give --judge MODEL.")
            else:
                raise OfaxError(
                    f"There is no metric {metric!r}. Choose from {', '.join(METRICS)}, or give "
                    "FILE.py:FUNCTION."
                )
        protocol = get_protocol(protocol or cls.protocol).name
        return cls(
            protocol,
            tuple(names),
            bertscore_model,
            tuple(own.values()),
            judge=os.fspath(judge) if judge else None,
        )

    def deciding(
        self,
        by: str | Sequence[str] | None,
        target_accuracy: float | None,
        min_confidence: float | None,
    ) -> "Scoring":
        if target_accuracy is not None and not 1 < target_accuracy < 100:
            raise OfaxError("--target-accuracy is a percentage above 1 and under 100, such as 95.")
        if min_confidence is not None and not 0 <= min_confidence <= 1:
            raise OfaxError("--min-confidence is a probability. Give a number from 0 to 1.")
        columns = (by,) if isinstance(by, str) else tuple(by or ())
        return replace(
            self, by=columns, target_accuracy=target_accuracy, min_confidence=min_confidence
        )

    @property
    def own_names(self) -> list[str]:
        labels = [measure.label for measure in self.own]
        return [*labels, JUDGE] if self.judge else labels


def _check_own(measure: OwnMeasure, taken: Collection[str]) -> None:
    if measure.label in (*METRICS, JUDGE, *taken):
        raise OfaxError(f"Two metrics are called {measure.label}. Rename the function.")
    measure.function  # noqa: B018  Reading it now shows a mistake before any work is done.


def own_names(figures: Iterable[str]) -> list[str]:
    """Those of a view's figures that come from the user's own functions, or from a judge."""
    return [name for name in figures if name not in METRICS]


def describe_judge(model: str) -> str:
    return f"The figures of judge are model-judged, by {model}, from 0 to 100. No person gave them."
