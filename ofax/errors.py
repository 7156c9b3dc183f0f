"""The one exception that means "this is yours to fix"."""

from collections.abc import Iterator
from contextlib import contextmanager


class OfaxError(Exception):
    """A problem with the input or the machine. Its message names the cause and the remedy.

    Commands print it without a traceback. Any other exception is a bug in ofax.
    """


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts a row's place, if it has one, before an error's message."""
    try:
        yield
    except OfaxError as error:
        raise OfaxError(f"{place}: {error}" if place else str(error)) from None


def abridge(items: list[str], limit: int = 10) -> str:
    """An indented list for a message, cut after `limit` lines."""
    lines = items[:limit]
    if len(items) > limit:
        lines.append(f"... and {len(items) - limit:,} more")
    return "".join(f"\n  {line}" for line in lines)


def first_line(error: BaseException) -> str:
    """A library's reason, to quote in a message."""
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def check_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and value < 1:
            raise OfaxError(f"{name} must be at least 1, not {value}.")
