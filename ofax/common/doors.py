"""Messages name settings as flags. A caller in Python or over HTTP gets them by its own names."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ofax.common.console import in_command, log, printable
from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError

_for_python = ContextVar("for_python", default=False)

_LEFT_ALONE = r"""(?<!\w)'[^'\n]*'|"[^"\n]*"|`[^`\n]*`|: (?:ofax|mlflow|deepspeed) .*"""
"""Quoted texts, which may be the user's own, and commands that are to be typed in a shell."""
_NAME = r"[a-z][a-z\d]*(?:-[a-z\d]+)*"
_VALUE = r"\d(?:[\w.]*\w)?\b(?!, \d)|\w+=\S*\w|\S*/\S*\w|[A-Z]{3,}(?![\w.:])"
_VALUE += r"|(?<=--conflicts )(?:latest|both)|(?<=--split )train|(?<=--ignore-column )[\w-]+(?=\.)"
_FLAG = rf"(?<![\w/.-])--(?P<no>no-)?(?P<name>{_NAME})(?: (?P<value>{_VALUE}))?"
_PART = re.compile(f"{_LEFT_ALONE}|{_FLAG}")
_SEVERAL_IMAGES = re.compile(r'column=\{"image": "[^"]*"\}(?: column=\{"image": "[^"]*"\})+')
_RENAMED = {"choice": "choices", "box": "boxes"}


def _as_keyword(match: re.Match[str]) -> str:
    if match["name"] is None:
        return match[0]
    name = _RENAMED.get(match["name"], match["name"]).replace("-", "_")
    value = match["value"]
    if match["no"]:
        return f"{name}=False" + (f" {value}" if value else "")
    if value is None:
        return f"`{name}`"
    key, equals, item = value.partition("=")
    if equals:
        return f'{name}={{"{key}": "{item}"}}'
    is_number = re.fullmatch(r"[\d.]+", value)
    return f"{name}={value}" if is_number or value.isupper() else f'{name}="{value}"'


def _as_one_list(match: re.Match[str]) -> str:
    names = re.findall(r': ("[^"]*")', match[0])
    return f'column={{"image": [{", ".join(names)}]}}'


def without_flags(message: str) -> str:
    """`Add --lora 16` becomes `Add lora=16`."""
    message = re.sub(r"\b([Tt]he same) command", r"\1 call", message)
    return _SEVERAL_IMAGES.sub(_as_one_list, _PART.sub(_as_keyword, message))


def speaking_to_python() -> bool:
    return _for_python.get()


def _reword(record: logging.LogRecord) -> bool:
    if speaking_to_python():
        record.msg = without_flags(record.getMessage())
        record.args = None
    return True


@contextmanager
def python_door() -> Iterator[None]:
    """Rewords the block's errors and messages, unless it is a command that runs it."""
    if in_command() or speaking_to_python():
        yield
        return
    token = _for_python.set(True)
    log.addFilter(_reword)
    try:
        yield
    except OfaxError as error:
        error.args = (printable(without_flags(without_secrets(str(error)))),)
        raise
    finally:
        _for_python.reset(token)
