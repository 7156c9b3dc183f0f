"""A row's pictures, as sharding knows them: by one name and one digest, however many they are."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from ofax.common.images import check_image
from ofax.records import Example

_SEPARATOR = "\x1f"
_NONE = "\x1e"
"""Starts the name of no picture at all. Such rows go together only if they ask the same."""


@dataclass(frozen=True)
class Picture:
    """A row's images, which have been found and decoded. Those of several are joined by "+"."""

    name: str
    sha256: str
    extension: str
    size: int

    @classmethod
    def of(cls, name: str, files: Sequence[bytes]) -> "Picture":
        return cls.known(name, files, list(map(check_image, files, file_names(name))))

    @classmethod
    def known(cls, name: str, files: Sequence[bytes], extensions: Sequence[str]) -> "Picture":
        """Of files that have been checked."""
        return cls(name, digest_of(name, files), "+".join(extensions), sum(map(len, files)))


def joint_name(names: str | Sequence[str], example: Example) -> str:
    if isinstance(names, str):
        return names
    return _SEPARATOR.join(names) if names else _NONE + digest_without_pictures(example)


def file_names(name: str) -> list[str]:
    return [] if name.startswith(_NONE) else name.split(_SEPARATOR)


def digest_of(name: str, files: Sequence[bytes]) -> str:
    return "+".join(hashlib.sha256(data).hexdigest() for data in files) or name.removeprefix(_NONE)


def digest_without_pictures(example: Example) -> str:
    asked = (example.context, example.question, example.choices)
    return hashlib.sha256(repr(asked).encode()).hexdigest()
