"""Keeps passwords out of all that is stored or shown, and local paths out of what is shared."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from ofax.errors import OfaxError

_HIDDEN = "***"
_PASSWORD = re.compile(
    r"((?:://|https?:/)[^\s/:\[]{0,200}:)(?:[^\s/]{0,200}|(?!\d+/)[^\s@]{0,200})@"
)
"""The second form has a bare slash in it. A Path has folded an address's two into one."""
_TOKEN = re.compile(r"(https?://?)[^\s/:@]{1,500}@(?![^\s/]*@)")
_IN_QUERY = re.compile(
    r"([?&][\w-]{0,40}(?:key|token|sig|secret|pass|pwd|credential|auth)[\w-]{0,40}=)[^\s&'\"]+",
    re.IGNORECASE,
)
_FOLDERS = re.compile(r"(?<![^\s=(])(?:file://|~)?/(?:[^\s/]+/)+")


def without_secrets(value: Any) -> Any:
    """A text, or any JSON value, with the passwords and tokens of its addresses as stars."""
    return _in_every_text(value, _starred)


def for_sharing(value: Any) -> Any:
    """The same, and of each absolute path only the last name."""
    return _in_every_text(value, lambda text: _FOLDERS.sub("./", _starred(text)))


def shareable_name(model: str) -> str:
    """A local model becomes ./NAME, which no library takes for an id on a hub."""
    path = PurePosixPath(model.removeprefix("file://"))
    if not path.is_absolute():
        return _starred(model)
    is_in_a_run = path.name == "model"
    return "./" + "/".join(path.parts[1:][-2 if is_in_a_run else -1 :])


def lasting_location(place: str) -> str:
    """For the user's own files: it leads to the same place from any working folder."""
    path = Path(place).expanduser()
    return str(path.resolve()) if "://" not in place and path.exists() else _starred(place)


def require_secret(address: str) -> None:
    if f"{_HIDDEN}@" in address or f"={_HIDDEN}" in address:
        raise OfaxError(f"No password is stored, and {address} lacks its own. Give it again.")


def _starred(text: str) -> str:
    if ":/" not in text:
        return text
    text = _PASSWORD.sub(rf"\1{_HIDDEN}@", text)
    text = _TOKEN.sub(rf"\1{_HIDDEN}@", text)
    return _IN_QUERY.sub(rf"\1{_HIDDEN}", text)


def _in_every_text(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {name: _in_every_text(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_every_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
