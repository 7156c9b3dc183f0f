"""One function for each thing that a user does. Commands and Python callers both come here.

Keywords are the flags' names. Each job imports torch and the like only once it needs them.
"""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ofax.common.console import log, owns_process, showing_progress
from ofax.models.ofa.config import NAMES

Location = str | os.PathLike[str]
"""A path, or where the flag takes one, an address or a name."""


_turn = threading.RLock()


@contextmanager
def job() -> Iterator[None]:
    """Decorates a job.

    Jobs in different threads take turns, because they share torch's random state, its process group
    and the environment. Ranks meet through environment variables, which a caller must not keep.
    """
    with _in_turn(), showing_progress():
        before = set(os.environ)
        try:
            yield
        finally:
            for name in () if owns_process() else set(os.environ) - before:
                del os.environ[name]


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
