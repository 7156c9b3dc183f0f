"""Results that took long to get, kept by key in a file that only grows."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ofax.common.files import open_for_writing

FORMAT_VERSION = 1


class Journal(dict[str, Any]):
    """Each line holds some entries. One that a crash has torn is passed over."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        for line in path.read_bytes().splitlines() if path and path.is_file() else ():
            with suppress(KeyError, TypeError, ValueError):
                self.update(json.loads(line)["entries"])

    def add(self, entries: dict[str, Any]) -> None:
        self.update(entries)
        if self._path:
            line = json.dumps({"format_version": FORMAT_VERSION, "entries": entries})
            with open_for_writing(self._path, "a") as file:
                file.write(f"\n{line}".encode())
                file.flush()
                os.fsync(file.fileno())
