"""Records fetched from object storage, kept on a local disk for all of a machine's ranks.

The order of training is a global shuffle, so no record is likelier to be needed next than
another, and the simplest policy is as good as any: when the cache is full, the oldest go.
"""

import hashlib
import os
from pathlib import Path

from filelock import FileLock

from ofax.common.console import log

_SUFFIX = ".record"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ofax" / "records"


class RecordCache:
    """Readers check what they get against its checksum, so a torn file is only a miss."""

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity = folder, capacity
        self._warned = False
        folder.mkdir(parents=True, exist_ok=True)

    def _path(self, key: str) -> Path:
        return self.folder / (hashlib.sha256(key.encode()).hexdigest()[:32] + _SUFFIX)

    def get(self, key: str) -> bytes:
        try:
            return self._path(key).read_bytes()
        except OSError:
            return b""

    def put(self, key: str, data: bytes) -> None:
        if len(data) > self.capacity:
            return
        ledger = self.folder / "bytes-used"
        try:
            with FileLock(self.folder / "lock"):
                noted = ledger.read_text() if ledger.exists() else ""
                used = int(noted) if noted.isdigit() else self.capacity  # Unknown: count again.
                if used + len(data) > self.capacity:
                    used = self._shrink(min(self.capacity * 9 // 10, self.capacity - len(data)))
                ledger.write_text(str(used + len(data)))  # First, so a crash can only overcount.
                self._path(key).write_bytes(data)
        except OSError as error:
            if not self._warned:
                log.warning(f"Cannot write to the cache {self.folder} ({error}); going on without.")
                self._warned = True

    def _shrink(self, limit: int) -> int:
        """Removes the oldest records until at most `limit` bytes remain, and says how many do."""
        files = [(path.stat(), path) for path in self.folder.glob(f"*{_SUFFIX}")]
        used = sum(status.st_size for status, _ in files)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used <= limit:
                break
            path.unlink()
            used -= status.st_size
        return used
