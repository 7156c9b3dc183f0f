"""Temperatures that make a model's confidence match how often it is right.

They act on whole answers' probabilities, after the text is chosen, so they change no text. An open
answer counts as two outcomes: itself, and all others together.

Open and ranked answers each have their own. Label smoothing takes probability from an open answer,
which a low temperature gives back. Ranking cancels that loss by itself, so the same temperature
would make ranked answers far too sure.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

OPEN, RANKED = "open", "ranked"
FEWEST_ROWS = 20
"""On fewer, a temperature would fit their noise."""

_TINY = 1e-12


def softmax(log_probs: Sequence[float], temperature: float = 1.0) -> list[float]:
    weights = np.exp((np.array(log_probs) - max(log_probs)) / temperature)
    return (weights / weights.sum()).tolist()


def open_confidence(log_prob: float, temperatures: Mapping[str, float]) -> float:
    if OPEN not in temperatures:
        return math.exp(min(log_prob, 0))
    others = math.log(max(-math.expm1(log_prob), _TINY))
    return softmax([log_prob, others], temperatures[OPEN])[0]


def fit_temperature(outcomes: Sequence[Sequence[float]], right: Sequence[bool]) -> float:
    """`outcomes` has each row's probabilities, that of the model's answer first.

    The targets are Platt's, a little inside 0 and 1, so that a model that made no mistake on a few
    rows does not become certain.
    """
    from scipy.optimize import minimize_scalar

    logs = np.full((len(outcomes), max(map(len, outcomes))), -np.inf)
    for row, probabilities in zip(logs, outcomes, strict=True):
        row[: len(probabilities)] = np.log(np.clip(probabilities, _TINY, None))
    hits, misses = sum(right), len(right) - sum(right)
    targets = np.where(right, (hits + 1) / (hits + 2), 1 / (misses + 2))

    def loss(log_temperature: float) -> float:
        scaled = logs / math.exp(log_temperature)
        scaled -= np.logaddexp.reduce(scaled, axis=1, keepdims=True)
        others = np.logaddexp.reduce(scaled[:, 1:], axis=1)
        return -float(np.mean(targets * scaled[:, 0] + (1 - targets) * others))

    return math.exp(minimize_scalar(loss, bounds=(-3, 3), method="bounded").x)
