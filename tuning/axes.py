"""Turns the values that a user lists into a space, every point of which is a run that can train."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import TypeAdapter, ValidationError

from ofax.common.config import SameInEveryTrial, describe_unknown, flag_of, marked
from ofax.errors import OfaxError
from trainer.data import with_choices
from trainer.settings.config import TrainConfig
from trainer.settings.effects import without_effect
from trainer.settings.stored import keeping_defaults
from tuning.folder import stored_settings
from tuning.space import Axis, Range, Space


def build_space(base: TrainConfig, axes: Mapping[str, Axis]) -> Space:
    for point in itertools.product(*map(some_values, axes.values())):
        config = base.replace(**dict(zip(axes, point, strict=True)))
        for name, reason in without_effect(config).items():
            if len(some_values(axes.get(name, []))) > 1:
                raise OfaxError(
                    f"Searching {flag_of(name)} would repeat one run: {reason}. Leave it out."
                )
    if len(set(map(bool, some_values(axes.get("lora", []))))) > 1 and not (
        "lr" in axes or base.stated("lr")
    ):
        raise OfaxError("Adapters and whole weights need different rates. Search --lr as well.")
    given = {name: min(some_values(axes[name])) for name in ("lr", "batch_size") if name in axes}
    base = base.replace(**given)
    stored = stored_settings(base.run_folder)
    if stored is not None:
        plain = {name: value for name, value in stored.items() if name not in axes}
        single = {name: plain[name][0] for name in ("lr", "batch_size") if name in plain}
        base = keeping_defaults(base, plain | single)
    if base.data or base.epochs:
        base = with_choices(base)
    if not base.stated("stop_when_learnt"):  # Trials are compared after equal numbers of rows.
        base = base.settle(stop_when_learnt=False)
    return Space(base, {"lr": [base.lr], "batch_size": [base.batch_size], **axes})


def some_values(axis: Axis) -> list[Any]:
    """All that are listed, or a range's ends."""
    return [axis.low, axis.high] if isinstance(axis, Range) else axis


def parse_axis(name: str, values: Sequence[Any]) -> Axis:
    """Values, or one range LOW:HIGH. A range of whole numbers stands for LOW and its doublings."""
    fields = TrainConfig.fields()
    if name not in fields:
        raise OfaxError(describe_unknown(name, fields))
    if name in marked(fields, SameInEveryTrial):
        raise OfaxError(f"{name} must be the same in every trial. Leave it out of the search.")
    if not values:
        raise OfaxError(f"{name} has no values to search. List some, or leave it out.")
    first = values[0]
    if len(values) > 1 or not isinstance(first, str) or first.count(":") != 1 or "/" in first:
        return list(dict.fromkeys(_checked(name, value) for value in values))
    low, high = (_checked(name, end) for end in first.split(":"))
    if not isinstance(low, int | float) or not low < high or (isinstance(low, int) and low < 1):
        raise OfaxError(f"{name}: {first} is no range. Write LOW:HIGH, or list the values.")
    if isinstance(low, int):
        return [low << shift for shift in range(int(high // low).bit_length())]
    return Range(low, high)


def _checked(name: str, value: Any) -> Any:
    """As JSON has it. A list becomes one text, which Tune and Optuna can take as a choice."""
    field = TrainConfig.fields()[name]
    kind: Any = Annotated[field.annotation, None, *field.metadata]
    adapter = TypeAdapter(kind)
    if name == "zero_stage" and str(value).isdigit():
        value = int(value)
    try:
        plain = adapter.dump_python(adapter.validate_python(value), mode="json")
    except ValidationError as error:
        raise OfaxError(f"{name}: {error.errors()[0]['msg']}, not {value!r}.") from None
    return " ".join(plain) if isinstance(plain, list) else plain
