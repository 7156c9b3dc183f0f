"""Where shards lie: a local folder, or any address that fsspec knows, such as s3:// or https://."""

import errno
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from ofax.console import log
from ofax.errors import OfaxError

T = TypeVar("T")

PATIENCE_SECONDS = 600
"""How long a store that has already answered may be down before a read gives up."""


def is_remote(location: str) -> bool:
    return "://" in location


class Storage:
    """Reads files and byte ranges below one root, waiting out a remote store's outages."""

    def __init__(self, root: str | Path) -> None:
        self.root = str(root).rstrip("/") or "/"
        self.remote = is_remote(self.root)
        self._answered = False

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes from `start`, or the whole file. Raises FileNotFoundError."""
        if not self.remote:
            with Path(self.url(name)).open("rb") as file:
                file.seek(start)
                return file.read(size)
        span = {} if size is None else {"start": start, "end": start + size}
        data: bytes = self._retry(name, lambda system, path: system.cat_file(path, **span))
        if size is not None and len(data) > size:
            raise OfaxError(
                f"The server of {self.url(name)} ignores range requests. Use one that honours "
                "them, or copy the shards to a local folder."
            )
        return data

    def names(self) -> list[str]:
        """What lies directly below the root, as far as the store will tell."""
        import fsspec

        try:
            system, path = fsspec.core.url_to_fs(self.root)
            return sorted(
                name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)
            )
        except Exception:  # Web servers, and some buckets, allow no listing.
            return []

    def size(self, name: str) -> int:
        if not self.remote:
            return Path(self.url(name)).stat().st_size
        return self._retry(name, lambda system, path: system.size(path))

    def _retry(self, name: str, request: Callable[[Any, str], T]) -> T:
        import fsspec

        try:  # fsspec keeps one client per process, so this is cheap and safe after a fork.
            system, path = fsspec.core.url_to_fs(self.url(name))
        except (ImportError, ValueError) as error:
            raise OfaxError(f"Cannot open {self.root}: {error}") from None
        # A store that has never answered is more likely a wrong address than an outage.
        deadline = time.monotonic() + (PATIENCE_SECONDS if self._answered else 5)
        pause = 0.5
        while True:
            try:
                result = request(system, path)
            except Exception as error:  # Each store's client has exceptions of its own.
                past_end = (
                    getattr(error, "status", 0) == 416 or getattr(error, "errno", 0) == errno.EINVAL
                )
                if past_end and name.endswith(".tar"):
                    raise EOFError(name) from None  # The range lies past the file's end.
                # A store that is starting up may deny having a file for a few seconds.
                missing = isinstance(error, FileNotFoundError)
                if missing and (not self._answered or pause > 8 or name.endswith(".json")):
                    raise
                if time.monotonic() > deadline:
                    raise OfaxError(
                        f"Cannot read {self.url(name)}: {error!r}. Check the address, the "
                        "credentials and the network, then run the same command again."
                    ) from None
                if pause == 0.5 and self._answered:
                    log.error(f"warning: reading {self.url(name)} failed ({error!r}); retrying.")
                time.sleep(pause)
                pause = min(pause * 2, 15)
            else:
                self._answered = True
                return result
