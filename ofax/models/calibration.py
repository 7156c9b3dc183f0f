"""Makes a model's confidence match how often it is right.

Calibration acts on whole answers' probabilities, after the text is chosen, so it changes no text.

    open answers     confidence = sigmoid(logit(p) / temperature + intercept)     (Platt scaling)
    ranked answers   probabilities = softmax(log p / temperature)

An open answer needs the intercept: a long one is improbable even when it is always right, and no
temperature moves a probability across 0.5. Ranked answers must add up to 1, so they have none.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

OPEN = "open"
OPEN_INTERCEPT = "open_intercept"
RANKED = "ranked"
"""The keys of a model's `temperatures`. A model that was saved without an intercept has 0."""

FEWEST_ROWS = 20
"""On fewer, a fit would follow their noise."""

_TINY = 1e-12
_SLOPE_PRIOR_WIDTH = 0.5
"""Of the log of the slope. If every row is right, the rows say nothing about the slope, and without
a prior it would fall to 0: any answer, however improbable, would then be called sure."""


def softmax(log_probs: Sequence[float], temperature: float = 1.0) -> list[float]:
    weights = np.exp((np.array(log_probs) - max(log_probs)) / temperature)
    return (weights / weights.sum()).tolist()


def _logit(log_prob: float) -> float:
    return log_prob - math.log(max(-math.expm1(log_prob), _TINY))


def open_confidence(log_prob: float, temperatures: Mapping[str, float]) -> float:
    if OPEN not in temperatures:
        return math.exp(min(log_prob, 0))
    logit = _logit(log_prob) / temperatures[OPEN] + temperatures.get(OPEN_INTERCEPT, 0.0)
    return softmax([logit, 0.0])[0]


def _targets(right: Sequence[bool]) -> NDArray[np.float64]:
    """Platt's: a little inside 0 and 1, so that a few rows without a mistake give no certainty."""
    hits = sum(right)
    misses = len(right) - hits
    return np.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2))


def fit_open(probabilities: Sequence[float], right: Sequence[bool]) -> dict[str, float]:
    """The temperature and the intercept, from the raw probability of each row's answer."""
    from scipy.optimize import minimize

    logs = np.log(np.clip(probabilities, np.finfo(float).tiny, 1))
    logits = np.array([_logit(log_prob) for log_prob in logs])
    centre = logits.mean()  # Around it, the slope and the intercept hardly affect each other.
    targets = _targets(right)

    def loss(values: NDArray[np.float64]) -> float:
        log_slope, at_centre = values
        scaled = math.exp(log_slope) * (logits - centre) + at_centre
        cross_entropy = np.sum(np.logaddexp(0, scaled) - targets * scaled)
        return float(cross_entropy + (log_slope / _SLOPE_PRIOR_WIDTH) ** 2 / 2)

    log_slope, at_centre = minimize(loss, [0.0, 0.0], bounds=[(-3, 3), (None, None)]).x
    slope = math.exp(log_slope)
    return {OPEN: 1 / slope, OPEN_INTERCEPT: float(at_centre - slope * centre)}


def fit_temperature(outcomes: Sequence[Sequence[float]], right: Sequence[bool]) -> float:
    """For ranked answers. `outcomes` has each row's probabilities, the highest first."""
    from scipy.optimize import minimize_scalar

    logs = np.full((len(outcomes), max(map(len, outcomes))), -np.inf)
    for row, probabilities in zip(logs, outcomes, strict=True):
        row[: len(probabilities)] = np.log(np.clip(probabilities, _TINY, None))
    targets = _targets(right)

    def loss(log_temperature: float) -> float:
        scaled = logs / math.exp(log_temperature)
        scaled -= np.logaddexp.reduce(scaled, axis=1, keepdims=True)
        others = np.logaddexp.reduce(scaled[:, 1:], axis=1)
        return -float(np.mean(targets * scaled[:, 0] + (1 - targets) * others))

    return math.exp(minimize_scalar(loss, bounds=(-3, 3), method="bounded").x)
