"""Where shards lie: a local folder, or any address that fsspec knows, such as s3:// or https://."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from ofax.common.console import log
from ofax.common.privacy import require_secret
from ofax.errors import OfaxError

T = TypeVar("T")
Trouble = Literal["missing", "past the end", "denied", "busy", "unreachable"]

PATIENCE_SECONDS = 600
"""How long a store that has answered may be down or busy before a read gives up."""
BRIEF_SECONDS = 15
"""A store that is starting up may deny having a file for so long, and a token may be renewed."""
_FIRST_SECONDS = 5
"""A store that has never answered is more likely a wrong address than an outage."""


class Denied(OfaxError):
    pass


def is_remote(location: str) -> bool:
    return "://" in location


def _answer(error: BaseException) -> tuple[int, str]:
    """The HTTP status, and the store's name for it. fsspec and s3fs wrap these in errors that
    mislead: any refusal of a HEAD is "not found", and any 400 an invalid argument.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(response := getattr(cause, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
            return status, str(response.get("Error", {}).get("Code", ""))
        if isinstance(status := getattr(cause, "status", None), int):
            return status, getattr(cause, "message", "")
        cause = cause.__cause__
    return 0, ""


def _trouble(error: BaseException) -> Trouble:
    status, _ = _answer(error)
    if status == 416:
        return "past the end"
    if status in (408, 429) or status >= 500:
        return "busy"
    if status == 404 or isinstance(error.__cause__ or error, FileNotFoundError):
        return "missing"
    return "denied" if status >= 400 or isinstance(error, PermissionError) else "unreachable"


def _describe(error: BaseException) -> str:
    status, name = _answer(error)
    return f"HTTP {status} {name}".strip() if status else repr(error.__cause__ or error)


class Storage:
    """Reads files and byte ranges below one root, waiting out a remote store's outages."""

    def __init__(self, root: str | Path) -> None:
        self.root = str(root).rstrip("/") or "/"
        self.remote = is_remote(self.root)
        self._answered = False
        require_secret(self.root)

    def url(self, name: str) -> str:
        return f"{self.root}/{name}"

    def locate(self, name: str) -> tuple[Any, str]:
        """fsspec's client, of which it keeps one per process, and the path within it."""
        import fsspec

        on_the_web = self.root.startswith(("http://", "https://"))
        options = {"client_kwargs": {"trust_env": True}} if on_the_web else {}  # For HTTP_PROXY.
        try:
            return fsspec.core.url_to_fs(self.url(name), **options)
        except (ImportError, ValueError) as error:
            raise OfaxError(f"Cannot open {self.root}: {error}") from None

    def read(self, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Up to `size` bytes from `start`, or the whole file. Raises FileNotFoundError."""
        if not self.remote:
            with Path(self.url(name)).open("rb") as file:
                file.seek(start)
                return file.read(size)
        span = {} if size is None else {"start": start, "end": start + size}
        data: bytes = self._request(name, lambda system, path: system.cat_file(path, **span))
        if size is not None and len(data) > size:
            raise OfaxError(
                f"The server of {self.url(name)} ignores range requests. Use one that honours "
                "them, or copy the shards to a local folder."
            )
        return data

    def names(self) -> list[str]:
        """What lies directly below the root, as far as the store will tell."""
        try:
            system, path = self.locate("")
            return sorted(
                name.rstrip("/").rpartition("/")[2] for name in system.ls(path, detail=False)
            )
        except Exception:  # Web servers, and some buckets, allow no listing.
            return []

    def size(self, name: str) -> int:
        if not self.remote:
            return Path(self.url(name)).stat().st_size
        return self._request(name, lambda system, path: system.size(path))

    def _patience(self, name: str, trouble: Trouble) -> float:
        if trouble == "busy":
            return PATIENCE_SECONDS
        if trouble == "unreachable":
            return PATIENCE_SECONDS if self._answered else _FIRST_SECONDS
        expected = trouble == "past the end" or name.endswith(".json")  # Manifests are sought.
        return BRIEF_SECONDS if self._answered and not expected else 0

    def _request(self, name: str, request: Callable[[Any, str], T]) -> T:
        import tenacity

        system, path = self.locate(name)

        def gives_up(state: Any) -> bool:
            patience = self._patience(name, _trouble(state.outcome.exception()))
            return bool(state.seconds_since_start >= patience)

        def warn(state: Any) -> None:
            if state.attempt_number == 1:  # As an error, so that any rank shows it.
                reason = _describe(state.outcome.exception())
                log.error(f"warning: reading {self.url(name)} failed ({reason}); retrying.")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Exception),
            stop=gives_up,
            wait=tenacity.wait_exponential(0.5, max=15) + tenacity.wait_random(0, 0.25),
            before_sleep=warn,
            reraise=True,
        )
        try:
            result = retrying(request, system, path)
        except Exception as error:  # Each store's client has exceptions of its own.
            raise self._as_ours(name, error) from None
        self._answered = True
        return result

    def _as_ours(self, name: str, error: Exception) -> Exception:
        trouble, cannot = _trouble(error), f"Cannot read {self.url(name)}: {_describe(error)}."
        if trouble == "missing":
            return FileNotFoundError(self.url(name))
        if trouble == "past the end":
            return EOFError(name)
        if trouble == "denied":
            return Denied(
                f"{cannot} The store refuses the request, as it does when credentials are wrong "
                "or have expired. Renew them, and run the same command again."
            )
        if trouble == "busy":
            return OfaxError(f"{cannot} The store stayed busy. Run the same command later.")
        return OfaxError(f"{cannot} Check the address, the credentials and the network.")
