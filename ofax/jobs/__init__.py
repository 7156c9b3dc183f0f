"""One function for each thing that a user does. Commands and Python callers both come here.

Keywords are the flags' names. Each job imports torch and the like only once it needs them.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ofax.common.console import owns_process, showing_progress

Location = str | os.PathLike[str]
"""A path, or where the flag takes one, an address or a name."""


@contextmanager
def job() -> Iterator[None]:
    """Decorates a job. Ranks meet through environment variables, which a caller must not keep."""
    before = set(os.environ)
    try:
        with showing_progress():
            yield
    finally:
        for name in () if owns_process() else set(os.environ) - before:
            del os.environ[name]


def as_flags(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """As the command line would give them: paths as texts, and without those left at None."""
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in keywords.items()
        if value is not None
    }
