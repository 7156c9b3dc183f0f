"""A search over training settings."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError
from ofax.jobs import Location, as_flags, job
from ofax.keywords import SweepKeywords
from ofax.measures import OwnMeasure
from ofax.models.ofa.config import NAMES
from ofax.results import Sweep
from trainer.settings.config import TrainConfig, resolve, take_functions
from tuning.settings import SweepConfig

Values = float | str | Sequence[Any]
"""One value, a list of them, or a range as "LOW:HIGH"."""

_ENABLING = ("reward", "lora", "rank_answers")
_PATHS = ("out", "data", "model", "deepspeed_config", "cache_dir", "exclude")


@job
@shows_keywords(SweepConfig, TrainConfig)
def sweep(
    *,
    task: str | None = None,
    data: Location | None = None,
    model: Location | None = None,
    out: Location | None = None,
    config: Location | None = None,
    lr: Values | None = None,
    batch_size: Values | None = None,
    temperature: Values | None = None,
    vary: Mapping[str, Values] | None = None,
    **settings: Unpack[SweepKeywords],
) -> Sweep:
    """Trains with several settings on Ray Tune, prints their table, and returns summary.json.

    `lr`, `batch_size` and `temperature` each take a list, or a range as "LOW:HIGH". `vary` gives
    the same for other settings, by name. The same call resumes.
    """
    from tuning.axes import build_space, parse_axis, some_values
    from tuning.driver import run_sweep

    flags = as_flags({"task": task, "data": data, "model": model, "out": out, **settings})
    own = {name: flags.pop(name) for name in SweepConfig.fields() if name in flags}
    own.setdefault("address", os.environ.get("RAY_ADDRESS") or None)
    search = SweepConfig.parse(own, "the settings")
    asked = {"lr": lr, "batch_size": batch_size, "temperature": temperature, **(vary or {})}
    listed, functions = _plain_values(as_flags(asked))
    axes = {name: parse_axis(name, values) for name, values in listed.items()}
    # One setting may be right only beside another that is searched, as --samples beside --reward.
    flags |= {name: some_values(axis)[0] for name, axis in axes.items() if name in _ENABLING}
    file = Path(config) if config else None
    base = resolve(flags, file, {"task": "combined", "out": "runs/sweep"}, functions)
    base = _with_absolute_paths(base.replace(stop_after=None))
    return cast(Sweep, run_sweep(build_space(base, axes), search))


def _plain_values(asked: Mapping[str, Any]) -> tuple[dict[str, list[Any]], dict[str, OwnMeasure]]:
    """Each axis as a list, and the code that any of its values names."""
    listed: dict[str, list[Any]] = {}
    functions: dict[str, OwnMeasure] = {}
    for typed, values in asked.items():
        name = typed.replace("-", "_")
        listed[name] = []
        for value in values if isinstance(values, list | tuple | range) else [values]:
            plain, named = take_functions(as_flags({name: value}))
            for key in named.keys() & functions.keys():
                if named[key] != functions[key]:
                    raise OfaxError(f"Two functions are called {key}. Give each its own name.")
            listed[name].append(plain.get(name))
            functions |= named
    return listed, functions


def _with_absolute_paths(config: TrainConfig) -> TrainConfig:
    """Ray's workers run in other folders."""
    paths = {}
    for name in filter(config.stated, _PATHS):
        value = getattr(config, name)
        if isinstance(value, Path) or (Path(value).exists() and value not in NAMES):
            paths[name] = str(Path(value).resolve())
    return config.replace(**paths)
