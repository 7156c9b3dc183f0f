"""All that a user chooses about how predictions are scored."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ofax.common.config import Config, Takes
from ofax.errors import OfaxError
from ofax.evaluation.metrics import METRICS
from ofax.evaluation.metrics.judge import JUDGE
from ofax.evaluation.protocols import PROTOCOLS
from ofax.measures import OwnMeasure, own_measure
from ofax.models.options import LOCATION, Reviewing

ONE_OR_SEVERAL = BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
"""A single text stands for a list of one."""


def _checked_metrics(given: Any) -> tuple[str | OwnMeasure, ...]:
    """Reading a user's function now shows a mistake before any work is done."""
    if isinstance(given, str) or callable(given):
        raise OfaxError("The metrics must be a list, also if there is only one.")
    names = []
    own: dict[str, OwnMeasure] = {}
    for metric in given:
        measure = own_measure(metric, own)
        if measure:
            if measure.label in (*METRICS, JUDGE, *(each.label for each in own.values())):
                raise OfaxError(f"Two metrics are called {measure.label}. Rename the function.")
            measure.function  # noqa: B018
            own[measure.name] = measure
        elif metric in (*METRICS, JUDGE):
            names.append(metric)
        else:
            raise OfaxError(
                f"There is no metric {metric!r}. Choose from {', '.join(METRICS)}, or give "
                "FILE.py:FUNCTION."
            )
    return (*names, *own.values())


class Measuring(Config):
    """What measures the explanations."""

    metrics: Annotated[
        tuple[Any, ...] | None,
        BeforeValidator(_checked_metrics),
        Takes("Iterable[str | Function]", {"nargs": "*", "action": "store", "metavar": "NAME"}),
    ] = Field(
        default=None,
        description=f"Only these of {', '.join(METRICS)}, and any functions of your own, as "
        "FILE.py:FUNCTION or package.module:FUNCTION. With no name, only the answers are scored.",
    )

    bertscore_model: str | None = None
    """The model behind BERTScore, as NAME or NAME:LAYER. Default: DistilBERT."""

    judge: Annotated[str | None, LOCATION] = None
    """Add the metric judge: this model rates each explanation by its picture. It may be
    openai:NAME."""

    @model_validator(mode="after")
    def _the_judge_has_a_model(self) -> Self:
        if JUDGE in (self.metrics or ()) and not self.judge:
            raise OfaxError("The metric judge needs a model. Give --judge MODEL.")
        return self


class Scoring(Measuring):
    """How predictions are scored."""

    protocol: Literal[tuple(PROTOCOLS)] | None = None  # type: ignore[valid-type]
    """The rules of scoring. Default: ofax, or lenient for a model not tuned on the task."""


class Deciding(Reviewing):
    """Where the model fails, and how far it can be trusted."""

    by: Annotated[
        tuple[str, ...],
        ONE_OR_SEVERAL,
        Takes("str | Sequence[str]", {"nargs": None, "action": "append", "metavar": "COLUMN"}),
    ] = ()
    """Also give the figures for each value of this column of yours; may be repeated."""

    target_accuracy: Annotated[float, Field(gt=1, lt=100)] | None = None
    """Find the confidence above which answers are this accurate, in percent, on new rows too."""


NO_DECISIONS = Deciding()
