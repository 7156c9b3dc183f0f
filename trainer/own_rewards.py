"""The rewards that a user names. Only their own command or call can bring code with it."""

import functools
import math
import runpy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from ofax.errors import OfaxError
from ofax.records import Example, Prediction

BUILT_IN = ("accuracy", "cider", "bertscore")

Function = Callable[[Example, Prediction], float]


@dataclass(frozen=True)
class OwnReward:
    """A function, or a file and the name of one in it."""

    source: Function | tuple[Path, str]

    @functools.cached_property
    def function(self) -> Function:
        if callable(self.source):
            return self.source
        path, name = self.source
        if not path.is_file():
            raise OfaxError(f"There is no file {path}. Correct --reward.")
        try:
            function = runpy.run_path(str(path)).get(name)
        except Exception as error:
            raise OfaxError(f"{path} fails as it is read: {error!r}. Correct it.") from None
        if not callable(function):
            raise OfaxError(f"{path} has no function {name}. Correct --reward.")
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        """Ranks exchange settings as plain pickles, which cannot hold a notebook's function."""
        return _restored, (cloudpickle.dumps(self.source),)


def _restored(source: bytes) -> OwnReward:
    return OwnReward(cloudpickle.loads(source))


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


def short_name(name: str) -> str:
    """As the log has it."""
    return name.rpartition(":")[2]


def from_caller(given: Any) -> tuple[list[str], dict[str, OwnReward]]:
    """The entries of `--reward`, and the code behind those that are not built in.

    From Python, `given` may also hold functions, or map names and functions to their weights.
    """
    if isinstance(given, str) and ".py:" not in given:
        given = given.split()
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [(one, None) for one in (given if isinstance(given, list | tuple) else [given])]
    entries, own = [], {}
    for reward, weight in pairs:
        if callable(reward):
            label = getattr(reward, "__name__", type(reward).__name__).strip("<>")
            own[entry := f"python:{label}"] = OwnReward(reward)
        else:
            name = split_weight(entry := str(reward))[0]
            file, _, function = name.rpartition(":")
            if file.endswith(".py"):
                own[name] = OwnReward((Path(file).expanduser().resolve(), function))
        entries.append(entry if weight is None else f"{entry}={weight}")
    return entries, own
