"""One reader per raw layout. Each yields rows, and stops at a malformed one, naming it."""

from collections.abc import Callable, Iterator
from pathlib import Path

from ofax.readers import esnlive, vcr, vqax
from ofax.readers.assets import Assets
from ofax.readers.rows import Dropped, Row

READERS: dict[str, Callable[[Path, Assets], Iterator[Row | Dropped]]] = {
    "vqax": vqax.read,
    "esnlive": esnlive.read,
    "vcr": vcr.read,
}
