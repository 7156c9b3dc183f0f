"""All the settings of a run, as one flat class that is made of the groups.

There is one way to build it, so no door can pass a check by. A value comes from the first of these
that has it: the user, what ofax has settled for this run, the objective, the recipe, the group.
"""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import PrivateAttr, ValidationInfo, model_validator

from ofax.common.config import Config, Fields, refuse_empty
from ofax.common.privacy import without_secrets
from ofax.common.text import open_text, read_json_object
from ofax.errors import OfaxError
from ofax.measures import OwnMeasure
from ofax.models.options import (
    Asking,
    Caching,
    Decoding,
    FixedDecoding,
    ModelChoice,
    ModelOptions,
    Opening,
    TrainedParts,
)
from ofax.models.traits import Traits
from trainer.objectives import OBJECTIVES, ObjectiveSettings, choose_objective
from trainer.settings.groups import Hardware, Mix, Outputs, Schedule, Targets, Validating
from trainer.settings.recipes import DEMO, paper_recipe

_CPU_MICRO_BATCH_SIZE = 4
_NANO_MICRO_BATCH_SIZE = 16


@dataclass(frozen=True)
class _Source:
    """What a config was built from, so that it can be built again with changes."""

    values: Mapping[str, Any] = field(default_factory=dict)
    settled: frozenset[str] = frozenset()
    """Those of the values that ofax chose."""
    functions: Mapping[str, OwnMeasure] = field(default_factory=dict)
    """The user's code. It is no value, so that no file of settings can bring any."""


class TrainConfig(
    Mix, ModelOptions, Targets, Schedule, Validating, FixedDecoding, Hardware, Caching, Outputs
):
    _source: _Source = PrivateAttr()
    _objective: ObjectiveSettings = PrivateAttr()

    @classmethod
    def groups(cls) -> list[type[Config]]:
        return [
            *(Mix, ModelChoice, Opening, TrainedParts, Targets, Schedule),
            *(Validating, FixedDecoding, Hardware, Caching, Outputs),
            *OBJECTIVES.values(),
        ]

    @classmethod
    def fields(cls) -> Fields:
        return {name: each for group in cls.groups() for name, each in group.fields().items()}

    @model_validator(mode="wrap")
    @classmethod
    def _build(cls, values: Any, validate: Callable[[Any], Self], info: ValidationInfo) -> Self:
        source = info.context or _Source()
        given = {name: value for name, value in values.items() if value is not None}
        refuse_empty(given)
        if "task" not in given:
            raise OfaxError("Say what to train on, with --task vqax, esnlive, vcr or combined.")
        if {"epochs", "max_steps"} <= given.keys():
            raise OfaxError("--epochs and --max-steps both set the run's length. Give one of them.")
        given["task"] = str(given["task"]).strip().lower()
        has_data = given.get("data") and "data" not in source.settled
        recipe = paper_recipe(given["task"]) if has_data else DEMO
        objective, shared = choose_objective(given)
        config = validate({"ema": False, **recipe, **objective.defaults, **shared})
        config._source = _Source(given, source.settled, source.functions)
        config._objective = objective
        objective.check(config)
        return config

    @model_validator(mode="after")
    def _has_reasons_to_put_first(self) -> Self:
        if not (self.explanations or self.applied_to(Traits()).reply_format.answer_leads):
            raise OfaxError("--reason-first and --no-explanations contradict each other. Drop one.")
        return self

    def may_get_adapters(self) -> bool:
        return self.lora is None and "lr" not in self.model_fields_set

    def replace(self, **changes: Any) -> Self:
        """As if the user had also given these. None takes a setting back."""
        return self._rebuilt(changes, self._source.settled - changes.keys())

    def settle(self, **choices: Any) -> Self:
        """With values that ofax chose, and that the user is not to be warned about."""
        return self._rebuilt(choices, self._source.settled | choices.keys())

    def _rebuilt(self, changes: Mapping[str, Any], settled: frozenset[str]) -> Self:
        source = _Source(settled=settled, functions=self.functions)
        return self.parse({**self._source.values, **changes}, "the settings", source)

    def stated(self, name: str) -> bool:
        return name in self._source.values and name not in self._source.settled

    def is_open(self, name: str) -> bool:
        """Neither the user, nor the objective, nor ofax has decided it yet."""
        source = self._source
        return name not in {*source.values, *source.settled, *self._objective.defaults}

    @property
    def objective_settings(self) -> ObjectiveSettings:
        return self._objective

    @property
    def functions(self) -> Mapping[str, OwnMeasure]:
        """Those that the user's own command or call has named."""
        return self._source.functions

    def as_json(self) -> dict[str, Any]:
        """What config.json holds, and --config takes."""
        values = self.model_dump(mode="json") | self._objective.model_dump(mode="json")
        return without_secrets(values)

    @property
    def decoding(self) -> Decoding:
        return Decoding(**self.model_dump(include=set(FixedDecoding.fields())))

    def kept_explaining(self, traits: Traits) -> list[str]:
        """The tasks whose rows without a reason are taught no end."""
        is_on = self.keep_explaining and self.explanations
        return [task for task in self.tasks if is_on and task not in traits.bare_tasks]

    @property
    def run_folder(self) -> Path:
        return self.out or Path("runs", f"{self.task}-{Path(self.model.partition('?')[0]).name}")

    @property
    def shards(self) -> str:
        return self.data or str(self.run_folder / "shards")

    def asking(self, folder: Path, precision: str) -> Asking:
        """How to ask the model that this run made."""
        kept = {"max_new_tokens", "trust_remote_code", *filter(self.stated, FixedDecoding.fields())}
        if self.cache_dir:
            kept.update(Caching.fields())
        values = self.model_dump(include=kept)
        return Asking.parse({**values, "model": str(folder), "precision": precision})

    def micro_size(self, ranks: int) -> int:
        """Examples per forward pass. Without a setting, this is the size for a CPU.

        The user cannot know a batch size that ofax chooses, so the setting is then only a limit.
        """
        is_limit = self.fit_schedule and not self.stated("batch_size")
        per_pass = ranks * (1 if is_limit else self.micro_batch_size or 1)
        if self.batch_size % per_pass:
            raise OfaxError(
                f"A step of {self.batch_size} examples cannot be split into passes of {per_pass} "
                f"(ranks: {ranks}, micro-batch size: {self.micro_batch_size or 1}). "
                f"Try --batch-size {-(-self.batch_size // per_pass) * per_pass}."
            )
        on_cpu = _NANO_MICRO_BATCH_SIZE if self.model == "nano" else _CPU_MICRO_BATCH_SIZE
        if self.stated("rows_per_picture"):  # One that ofax chose must not cost memory.
            on_cpu = max(on_cpu, self.rows_per_picture)
        share = self.batch_size // ranks
        sizes = range(1, (self.micro_batch_size or on_cpu) + 1)
        return max(size for size in sizes if share % size == 0)


def read_settings(path: Path) -> dict[str, Any]:
    """A TOML or JSON file of settings, named as the flags are."""
    if path.suffix.lower() == ".toml":
        with open_text(path) as file:
            try:
                values = tomllib.loads(file.read())
            except tomllib.TOMLDecodeError as error:
                raise OfaxError(f"{path}: {error}. Correct the TOML there.") from None
    else:
        values = read_json_object(path)
    return {name.replace("-", "_"): value for name, value in values.items()}


def take_functions(flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, OwnMeasure]]:
    """Of the user's own command or call: plain values, and the code that they name."""
    values = dict(flags)
    functions: dict[str, OwnMeasure] = {}
    for objective in OBJECTIVES.values():
        functions |= objective.take_functions(values)
    return values, functions


def resolve(
    flags: Mapping[str, Any],
    file: Path | None = None,
    defaults: Mapping[str, Any] | None = None,
    more_functions: Mapping[str, OwnMeasure] | None = None,
) -> TrainConfig:
    """Flags win over the file, and that over a command's own `defaults`."""
    flags, functions = take_functions(flags)
    in_file = read_settings(file) if file else {}
    lengths = {"epochs", "max_steps"}
    if lengths & flags.keys():  # They are two ways to give one length.
        in_file = {name: value for name, value in in_file.items() if name not in lengths}
    values = {**in_file, **flags}
    for name, value in (defaults or {}).items():
        if values.get(name) is None:
            values[name] = value
    origin = f"{file} or the other settings" if file else "the settings"
    return TrainConfig.parse(
        values, origin, _Source(functions={**functions, **(more_functions or {})})
    )
