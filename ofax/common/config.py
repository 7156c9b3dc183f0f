"""The base of every settings class, and the facts that can be stated about a setting.

Each fact stands once, beside its setting:

    stop_after: Annotated[PositiveInt | None, MayChangeOnResume] = None

Flags, Python keywords, `--help`, resumes and sweeps all read it from there.
"""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from ofax.errors import OfaxError, abridge

T = TypeVar("T")
C = TypeVar("C", bound="Config")
Fields = Mapping[str, FieldInfo]
"""Settings by the names that users give them."""


MAY_BE_EMPTY = ("instruction", "context")


class Essential:
    """Most runs need it, so `--help` shows it first."""


class MayChangeOnResume:
    """It says where or how a run is computed, and not what."""


class Chosen:
    """Its default is the paper's. Outside that recipe, ofax chooses it for each new run."""


class SameInEveryTrial:
    """A sweep cannot search it."""


@dataclass(frozen=True)
class Formerly:
    """What runs did before this setting existed. A stored run that lacks it keeps that value."""

    value: Any


@dataclass(frozen=True)
class OnlyFor:
    """The one kind of backbone for which it means anything."""

    kind: str


@dataclass(frozen=True)
class ElsewhereCalled:
    """Its name in TRL and transformers, for a hint to those who try that."""

    name: str


@dataclass(frozen=True)
class Takes:
    """What a caller may give for it, where that is more than its type shows."""

    keyword: str
    """The keyword's type, as Python source."""
    flag: Mapping[str, Any] | None = None
    """The flag's options, for argparse."""


def fact(field: FieldInfo, kind: type[T]) -> T | None:
    return next((each for each in field.metadata if isinstance(each, kind)), None)


def marked(fields: Fields, mark: type) -> set[str]:
    return {name for name, field in fields.items() if mark in field.metadata}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_empty(values: Mapping[str, Any]) -> None:
    """An unset variable gives an empty value, which must not pass for a default or for `.`"""
    for name, value in values.items():
        items = value if isinstance(value, list | tuple) else [value]
        is_empty = any(isinstance(item, str) and not item.strip() for item in items)
        if is_empty and name not in MAY_BE_EMPTY:
            raise OfaxError(
                f"{flag_of(name)} is empty, as from an unset variable. Give it a value."
            )


def closest(name: str, names: Iterable[str] | Fields) -> str | None:
    """The setting that a wrong name was likely meant to be."""
    meant = {each: each for each in names}
    fields = names if isinstance(names, Mapping) else {}
    for each, field in fields.items():
        if other := fact(field, ElsewhereCalled):
            meant[other.name] = each
    matches = difflib.get_close_matches(name.replace("-", "_").lower(), meant, 1)
    return meant[matches[0]] if matches else None


class Config(BaseModel):
    """Frozen, and rejects unknown keys. A field's docstring becomes its line in `--help`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        serialize_by_alias=True,
    )

    @classmethod
    def fields(cls) -> Fields:
        return {field.alias or name: field for name, field in cls.model_fields.items()}

    @classmethod
    def own_fields(cls) -> Fields:
        """Those that this class adds to its bases'."""
        own = (name for name in cls.__annotations__ if name in cls.model_fields)
        return {cls.model_fields[name].alias or name: cls.model_fields[name] for name in own}

    @classmethod
    def groups(cls) -> list[type["Config"]]:
        """The classes that it is made of, in the order of `--help`."""
        return [each for each in cls.__mro__ if issubclass(each, Config) and each.own_fields()]

    def part(self, group: type[C]) -> C:
        """Those of its settings that belong to `group`."""
        names = self.model_fields_set & group.model_fields.keys()
        return group.parse({name: getattr(self, name) for name in names})

    @classmethod
    def parse(
        cls, values: Mapping[str, Any], origin: str = "the settings", context: Any = None
    ) -> Self:
        """Validates `values`, blaming `origin` (a file, or the command line) for mistakes."""
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            problems = [_describe(problem, cls.fields()) for problem in error.errors()]
            raise OfaxError(f"Correct this in {origin}:{abridge(problems)}") from None

    def replace(self, **changes: Any) -> Self:
        return self.parse({**self.model_dump(), **changes})


def describe_unknown(name: str, known: Iterable[str] | Fields) -> str:
    meant = closest(name, known)
    return f"{name}: there is no such setting" + (f". Did you mean {meant}?" if meant else "")


def _describe(problem: Mapping[str, Any], fields: Fields) -> str:
    name = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == "extra_forbidden":
        return describe_unknown(name, fields)
    if problem["type"] == "missing":
        return f"{name}: is missing"
    return f"{name}: {problem['msg']}, not {problem['input']!r:.80}"
