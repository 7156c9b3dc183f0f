"""A metric that cannot run is shown as missing, with the reason. It is never given a number."""

from ofax.errors import OfaxError


class Unavailable(OfaxError):
    """Says why a metric cannot run here, and what would let it."""


class Unreadable(Unavailable):
    """The metric runs, but cannot judge one task's texts."""
