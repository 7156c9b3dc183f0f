"""One function for each thing that a user does. Commands and Python callers both come here.

Keywords are the flags' names. A job that may end without torch imports it only once it needs it.
"""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from ofax.common.config import refuse_empty
from ofax.common.console import log, owns_process, showing_progress
from ofax.common.doors import python_door
from ofax.keywords import Location
from ofax.models.ofa.config import NAMES

__all__ = ["Location", "as_flags", "job"]

P = ParamSpec("P")
T = TypeVar("T")

_turn = threading.RLock()


def job(function: Callable[P, T]) -> Callable[P, T]:
    """Jobs in different threads take turns, because they share torch's random state, its process
    group and the environment.
    """

    @functools.wraps(function)
    def run(*arguments: P.args, **keywords: P.kwargs) -> T:
        with _in_turn(), python_door(), showing_progress(), _restoring_environment():
            refuse_empty(dict(zip(inspect.signature(function).parameters, arguments, strict=False)))
            refuse_empty(keywords)
            with _without_other_copies():
                return function(*arguments, **keywords)

    return run


@contextmanager
def _restoring_environment() -> Iterator[None]:
    """Ranks meet through environment variables, which a caller must not keep."""
    before = set(os.environ)
    try:
        yield
    finally:
        for name in () if owns_process() else set(os.environ) - before:
            del os.environ[name]


@contextmanager
def _without_other_copies() -> Iterator[None]:
    """Loading a registered model puts its own copy of ofax first on the path. A job's ranks and
    workers would import that copy.
    """
    ours = Path(__file__).parents[1]
    copies = {place: Path(entry, "ofax") for place, entry in enumerate(sys.path)}
    others = {
        place: sys.path[place]
        for place, copy in copies.items()
        if (copy / "__init__.py").is_file() and not copy.samefile(ours)
    }
    sys.path[:] = [entry for entry in sys.path if entry not in others.values()]
    try:
        yield
    finally:
        for place, entry in others.items():
            sys.path.insert(place, entry)


@contextmanager
def _in_turn() -> Iterator[None]:
    if not _turn.acquire(blocking=False):
        log.warning("Waiting for an ofax job in another thread. Use processes to run two at once.")
        _turn.acquire()
    try:
        yield
    finally:
        _turn.release()


def as_flags(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """As the command line would give them: paths as texts, and without those left at None."""
    flags = {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
        if value is not None
    }
    if isinstance(keywords.get("model"), os.PathLike) and flags["model"] in NAMES:
        flags["model"] = f"./{flags['model']}"  # A path is never one of OFA's names.
    return flags
