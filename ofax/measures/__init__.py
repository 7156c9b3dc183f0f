"""A measure is a plain function of an example and a prediction, which gives a number.

It serves as a reward or as a metric. A user's own comes as a callable, as FILE.py:FUNCTION or as
package.module:FUNCTION. That is code, so it is taken only from the user's own command or call, and
never from a file of settings.
"""

import functools
import importlib
import math
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from ofax.errors import OfaxError
from ofax.records import Example, Prediction

Function = Callable[[Example, Prediction], float]
Measures = str | Function | Sequence[str | Function] | Mapping[Any, float]
"""Names and functions, which as rewards may have weights."""

_CALLABLE = "python"
"""Stands for the place of a function that was handed over itself."""


@dataclass(frozen=True)
class OwnMeasure:
    name: str
    """PLACE:FUNCTION, as a run's settings hold it."""
    source: Function | Path | str
    """The function, or the file or the module that has it."""
    folder: str = field(default_factory=os.getcwd)
    """Where the user stood. A module is also sought there."""

    @property
    def label(self) -> str:
        return label_of(self.name)

    @functools.cached_property
    def function(self) -> Function:
        if callable(self.source):
            return self.source
        function = _names_in(self.source, self.folder).get(self.label)
        if not callable(function):
            raise OfaxError(f"{self.source} has no function {self.label}. Correct {self.name}.")
        return function

    def __call__(self, example: Example, prediction: Prediction) -> float:
        """An error names the row, and the line of the user's code."""
        function = self.function
        try:
            value = function(example, prediction)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            problem = f"raised {error!r} ({place.filename}, line {place.lineno})"
        else:
            if _is_finite_number(value):
                return float(value)
            problem = f"returned {value!r:.60}, which is no finite number,"
        raise OfaxError(
            f"The function {self.label} {problem} on the {example.task} example {example.id}, for "
            f"the output {prediction.text!r:.200}."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Ranks exchange settings as plain pickles, which cannot hold a notebook's function."""
        return _restored, (self.name, cloudpickle.dumps(self.source), self.folder)


def _restored(name: str, source: bytes, folder: str) -> OwnMeasure:
    return OwnMeasure(name, cloudpickle.loads(source), folder)


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _names_in(place: Path | str, working_folder: str) -> Mapping[str, Any]:
    if isinstance(place, Path) and not place.is_file():
        raise OfaxError(f"There is no file {place}. Correct its name.")
    sys.path.append(working_folder)  # A command, unlike a script, does not look there by itself.
    try:
        if isinstance(place, Path):
            return runpy.run_path(str(place))
        return vars(importlib.import_module(place))
    except Exception as error:
        raise OfaxError(f"{place} fails as it is read: {error!r}. Correct it.") from None
    finally:
        sys.path.reverse()
        sys.path.remove(working_folder)
        sys.path.reverse()


def label_of(name: str) -> str:
    """The name under which logs and tables show a measure."""
    return name.rpartition(":")[2]


def own_measure(given: object, taken: Collection[str] = ()) -> OwnMeasure | None:
    """None if `given` names no code. Lambdas and partials are numbered past the `taken` names."""
    if callable(given):
        label = getattr(given, "__name__", type(given).__name__).strip("<>")
        name = f"{_CALLABLE}:{label}"
        number = 1
        while name in taken:
            number += 1
            name = f"{_CALLABLE}:{label}_{number}"
        return OwnMeasure(name, given)
    name = str(given).strip()
    place = name.rpartition(":")[0]
    if place.endswith(".py"):
        return OwnMeasure(name, Path(place).expanduser().resolve())
    if place != _CALLABLE and re.fullmatch(r"\w+(\.\w+)*", place):
        return OwnMeasure(name, place)
    return None
