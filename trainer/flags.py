"""Command-line flags, made from a settings class's fields and their docstrings."""

import argparse
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal, NoReturn

from ofax.common.config import Config
from trainer.config import TrainConfig, resolve


class Parser(argparse.ArgumentParser):
    """Takes no abbreviations, which a new flag could break, and keeps its errors short."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See `{self.prog} --help`.\n")

    def parse(self, arguments: list[str] | None = None) -> argparse.Namespace:
        import difflib

        known, unknown = self.parse_known_args(arguments)
        if unknown:
            flags = self._option_string_actions
            close = difflib.get_close_matches(unknown[0].partition("=")[0], flags, 1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            self.error(f"unknown argument {unknown[0]}{hint}")
        return known


def _members(annotation: Any) -> list[Any]:
    """The types in a union, or the one type."""
    if typing.get_origin(annotation) is Literal or not typing.get_args(annotation):
        return [annotation]
    return list(typing.get_args(annotation))


def add_settings(
    parser: argparse.ArgumentParser, settings: type[Config], names: Collection[str] | None = None
) -> None:
    """Flags that were not given stay out of the namespace, so that other sources can fill them."""
    for name, field in settings.model_fields.items():
        name = field.alias or name
        if names is not None and name not in names:
            continue
        text = " ".join((field.description or "").split()).replace("%", "%%")
        options: dict[str, Any] = {"metavar": name.split("_")[-1].upper()}
        kind = _members(field.annotation)[0]
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif typing.get_origin(kind) is Literal:
            options = {"choices": typing.get_args(kind), "type": type(typing.get_args(kind)[0])}
        elif typing.get_origin(field.annotation) is tuple:
            options |= {"nargs": "+", "action": "extend"}
        if kind is not bool and not field.is_required() and field.default not in (None, ()):
            text += f" Default: {field.default}."
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, help=text, default=argparse.SUPPRESS, **options)


def given_settings(arguments: argparse.Namespace, settings: type[Config]) -> dict[str, Any]:
    names = {field.alias or name for name, field in settings.model_fields.items()}
    return {name: value for name, value in vars(arguments).items() if name in names}


def add_training_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    own = [field.alias or name for name, field in TrainConfig.model_fields.items()]
    run_first = own[own.index("task") :], own[: own.index("task")]
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="Settings in TOML or JSON. Flags win over it."
    )
    for names in run_first:
        add_settings(parser, TrainConfig, set(names) - set(without))


def training_config(arguments: argparse.Namespace, **defaults: Any) -> TrainConfig:
    return resolve(given_settings(arguments, TrainConfig), arguments.config, defaults)
