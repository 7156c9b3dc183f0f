"""Command-line flags, made from a settings class's fields and their docstrings."""

import argparse
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NoReturn

from pydantic.fields import FieldInfo

from ofax.common.config import (
    MAY_BE_EMPTY,
    Config,
    Essential,
    Fields,
    Takes,
    closest,
    fact,
    flag_of,
    marked,
)
from ofax.common.signatures import describe, plain_type, title
from trainer.settings.config import TrainConfig, resolve


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which a new flag could break, and keeps its errors short."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def parse(self, arguments: list[str] | None = None) -> argparse.Namespace:
        known, unknown = self.parse_known_args(arguments)
        if unknown:
            meant = self._closest_flag(unknown[0].partition("=")[0])
            hint = f" (did you mean {meant}?)" if meant else ""
            self.error(f"unknown argument {unknown[0]}{hint}")
        return known

    def _get_value(self, action: argparse.Action, text: str) -> Any:
        """Before `type` turns an empty text into the current folder."""
        if not text.strip() and action.dest not in MAY_BE_EMPTY:
            raise argparse.ArgumentError(action, "it is empty, as from an unset variable")
        return super()._get_value(action, text)

    def _closest_flag(self, typed: str) -> str | None:
        fields = TrainConfig.fields()
        names = (flag.lstrip("-").replace("-", "_") for flag in self._option_string_actions)
        meant = closest(typed.lstrip("-"), {name: fields.get(name, FieldInfo()) for name in names})
        return meant and flag_of(meant)


def add_settings(parser: argparse._ActionsContainer, fields: Fields) -> None:
    """Flags that were not given stay out of the namespace, so that other sources can fill them.

    Training's essential settings may also come from --config, so no flag is required there.
    """
    for name, field in fields.items():
        options: dict[str, Any] = {"metavar": name.partition("_per_")[0].split("_")[-1].upper()}
        kind = plain_type(field.annotation)
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(kind) is Literal:
            options = {"choices": typing.get_args(kind), "type": type(typing.get_args(kind)[0])}
        elif typing.get_origin(kind) is tuple:
            options |= {"nargs": "+", "action": "extend"}
        if takes := fact(field, Takes):
            options |= takes.flag or {}
        text = describe(field).replace("%", "%%")
        options["required"] = field.is_required() and Essential not in field.metadata
        parser.add_argument(flag_of(name), help=text, default=argparse.SUPPRESS, **options)


def add_flags(
    parser: argparse.ArgumentParser, settings: type[Config], without: Collection[str] = ()
) -> None:
    """A section for each group of settings."""
    for group in settings.groups():
        fields = {name: field for name, field in group.own_fields().items() if name not in without}
        add_settings(parser.add_argument_group(title(group)), fields)


def given_settings(arguments: argparse.Namespace, settings: type[Config]) -> dict[str, Any]:
    names = settings.fields()
    return {name: value for name, value in vars(arguments).items() if name in names}


def add_training_flags(
    parser: argparse.ArgumentParser, without: Collection[str] = ()
) -> argparse._ArgumentGroup:
    """A section for each group of settings. Returns the one for the command's own flags."""
    parser.usage = "%(prog)s [flags]"
    fields = {name: field for name, field in TrainConfig.fields().items() if name not in without}
    essential = marked(fields, Essential)
    first = parser.add_argument_group("What most runs need")
    add_settings(first, {name: field for name, field in fields.items() if name in essential})
    own = parser.add_argument_group("This command")
    own.add_argument(
        "--config", type=Path, metavar="FILE", help="Settings in TOML or JSON. Flags win over it."
    )
    add_flags(parser, TrainConfig, {*without, *essential})
    return own


def training_config(arguments: argparse.Namespace, **defaults: Any) -> TrainConfig:
    return resolve(given_settings(arguments, TrainConfig), arguments.config, defaults)
