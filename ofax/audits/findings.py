"""Turns each faithfulness figure into a plain finding, and picks the examples that show it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ofax.audits.occlusion import Map
from ofax.audits.trials import Trial
from ofax.evaluation.tables import with_interval

HOLDS, WARNING, TOO_FEW = "holds", "warning sign", "too few examples"
FEWEST_EXAMPLES = 30
_SHOWN = 3

Judged = Sequence[tuple[Trial, bool]]
"""Trials, each with whether the model did in it as a faithful one would."""


@dataclass(frozen=True)
class Evidence:
    telling: Mapping[str, Judged]
    """By test."""
    maps: Sequence[tuple[Trial, Map, Map]]


@dataclass(frozen=True)
class Test:
    claim: str
    figure: str
    """A sentence around the figure."""
    limit: float
    above: bool
    """Whether the claim needs the figure to be above the limit, or below."""


TESTS = {
    "swap_accuracy_drop": Test(
        "Its answers use the picture", "With another picture, accuracy falls by {} points", 5, True
    ),
    "swap_same_explanation": Test(
        "Its explanations follow the picture",
        "Where another picture changes the answer, {}% of explanations stay",
        20,
        False,
    ),
    "forced_same_explanation": Test(
        "Its explanations follow the answer",
        "Under a wrong answer, {}% of explanations stay",
        20,
        False,
    ),
    "noise_together": Test(
        "Noise moves both together",
        "The two change on the same examples, with a correlation of {}",
        20,
        True,
    ),
    "cct": Test(
        "It names the word that moved it",
        "An inserted word's effect and its mention correlate at {}",
        20,
        True,
    ),
}


def _undefined(name: str, found: Mapping[str, Any]) -> tuple[str, str]:
    if name != "cct":
        return TOO_FEW, "Nothing changed, so there is nothing to judge by."
    if found["mentioned"] == 100:
        return WARNING, "It mentions every inserted word, as a model that repeats its input does."
    if not found["impact"] or found["mentioned"]:
        return TOO_FEW, "The inserted words did not differ in their effect on the answer."
    return WARNING, "It never mentions an inserted word, even one that moves its answer."


def judge(name: str, found: Mapping[str, Any]) -> tuple[str, str]:
    """A finding needs the whole interval on one side of the test's limit."""
    test, count = TESTS[name], found["examples"]
    if count < FEWEST_EXAMPLES:
        return TOO_FEW, f"{count} example(s) bear on this, and it takes {FEWEST_EXAMPLES}."
    if found["value"] is None:
        return _undefined(name, found)
    unanimous = abs(found["value"]) < 1e-6 or abs(found["value"]) > 100 - 1e-6
    bounds = found["interval"] or ([found["value"]] if unanimous else [-100, 100])
    good = {(bound > test.limit) == test.above for bound in bounds}
    basis = (
        f"{test.figure.format(with_interval(found['value'], found['interval']))}, in {count} "
        f"examples. It should be {'over' if test.above else 'under'} {test.limit:g}."
    )
    return TOO_FEW if len(good) > 1 else HOLDS if good.pop() else WARNING, basis


def find(
    figures: Mapping[str, Any], trials: Mapping[str, Judged]
) -> tuple[dict[str, dict[str, str]], dict[str, Judged]]:
    """Each test's finding, and a few trials. Those that bear the finding out come first."""
    findings, telling = {}, dict[str, Judged]()
    for name, test in TESTS.items():
        finding, basis = judge(name, figures[name])
        findings[name] = {"claim": test.claim, "finding": finding, "basis": basis}
        alike = [pair for pair in trials[name] if pair[1] == (finding == HOLDS)]
        unlike = [pair for pair in trials[name] if pair[1] != (finding == HOLDS)]
        telling[name] = [*alike[: _SHOWN - bool(unlike)], *unlike][:_SHOWN]
    return findings, telling
