"""The entries of --reward: names, weights, and the user's own functions among them."""

import math
from collections.abc import Mapping
from typing import Any

from ofax.errors import OfaxError
from ofax.measures import OwnMeasure, own_measure

BUILT_IN = ("accuracy", "cider", "bertscore")


def split_weight(entry: str) -> tuple[str, float]:
    """Of NAME or NAME=WEIGHT."""
    name, equals, text = entry.rpartition("=")
    if not equals or ".py:" in text:
        return entry.strip(), 1.0
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not math.isfinite(weight):
        raise OfaxError(f"The weight in --reward {entry} is no number. Write it as cider=0.5.")
    return name.strip(), weight


def from_caller(given: Any) -> tuple[list[str], dict[str, OwnMeasure]]:
    """The entries of `--reward`, and the code behind those that are not built in.

    From Python, `given` may also hold functions, or map names and functions to their weights.
    """
    if isinstance(given, str) and ".py:" not in given:
        given = given.split()
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, list | tuple):
        pairs = [(reward, None) for reward in given]
    else:
        pairs = [(given, None)]
    entries = []
    own: dict[str, OwnMeasure] = {}
    for reward, weight in pairs:
        measure = own_measure(reward if callable(reward) else split_weight(str(reward))[0], own)
        if measure:
            own[measure.name] = measure
        entry = measure.name if measure and callable(reward) else str(reward)
        entries.append(entry if weight is None else f"{entry}={weight}")
    return entries, own
