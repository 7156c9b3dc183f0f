"""Shows `help()` the settings that a function takes as `**keywords`."""

import inspect
import textwrap
import typing
from collections.abc import Callable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar

from pydantic.fields import FieldInfo

from ofax.common.config import Chosen, Config, Takes, fact
from ofax.common.doors import without_flags

F = TypeVar("F", bound=Callable[..., Any])


def plain_type(annotation: Any) -> Any:
    """A setting's type without its constraints, and without None."""
    if typing.get_origin(annotation) in (Annotated, UnionType, typing.Union):
        members = (each for each in typing.get_args(annotation) if each is not NoneType)
        return plain_type(next(members))
    return annotation


def type_name(field: FieldInfo) -> str:
    """As Python source. None always means the default."""
    kind = plain_type(field.annotation)
    if takes := fact(field, Takes):
        name = takes.keyword
    elif typing.get_origin(kind) is Literal:
        name = f"Literal[{', '.join(map(repr, typing.get_args(kind)))}]"
    else:
        name = "Location" if kind is Path else kind.__name__
    return name if field.is_required() else f"{name} | None"


def describe(field: FieldInfo) -> str:
    """A setting's text, with its default unless the text gives that."""
    text = " ".join((field.description or "").split())
    is_switch = plain_type(field.annotation) is bool
    if is_switch or field.is_required() or field.default in (None, ()):
        return text
    if Chosen in field.metadata:
        return f"{text} Default: chosen for the run, and {field.default} in the paper's recipe."
    return f"{text} Default: {field.default}."


def title(group: type[Config]) -> str:
    return (group.__doc__ or group.__name__).partition("\n")[0].partition(". ")[0].rstrip(".")


class _Source(str):
    """Appears in a signature without quotes."""

    def __repr__(self) -> str:
        return str(self)


def shows_keywords(*settings: type[Config]) -> Callable[[F], F]:
    """Adds the settings to the signature and the docstring. ofax/keywords.py has the same
    for editors and mypy.
    """

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        named = {n: p for n, p in signature.parameters.items() if p.kind is not p.VAR_KEYWORD}
        sections = [inspect.cleandoc(function.__doc__ or "")]
        for group in (group for each in settings for group in each.groups() if group.own_fields()):
            lines = [f"{without_flags(title(group))}:"]
            for name, field in group.own_fields().items():
                text = f"{name}: {without_flags(describe(field))}"
                lines += textwrap.wrap(text, 96, initial_indent="    ", subsequent_indent=" " * 8)
                parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
                named.setdefault(name, parameter.replace(annotation=_Source(type_name(field))))
            sections.append("\n".join(lines))
        function.__doc__ = "\n\n".join(sections)
        vars(function)["__signature__"] = signature.replace(parameters=list(named.values()))
        return function

    return decorate
