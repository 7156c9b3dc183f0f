"""Which split a cell, a file, a folder or a sheet names."""

import re
from collections.abc import Sequence

_WORDS = {
    "train": "train|training",
    "val": "val|dev|valid|validation",
    "test": "test|testing|valtest",
}
_ENDING = r"(?:[ _-]?(?:set|data|dataset|split)s?)?"
_BESIDE_TRAIN = {"eval": "val", "evaluation": "val", "holdout": "test", "heldout": "test"}
"""These name a split only where another name says train."""


def split_named(text: str) -> str | None:
    """Of a text that is nothing but a split's name."""
    for split, words in _WORDS.items():
        if re.fullmatch(f"(?:{words}){_ENDING}", text.strip(), re.IGNORECASE):
            return split
    return None


def split_in_name(name: str) -> str | None:
    """Of a name that has one split among its words, as trainset, vqaTest and val_x have."""
    return _only(set(map(split_named, _words(name))))


def splits_in_names(names: Sequence[str]) -> list[str | None]:
    """Of names that stand together, such as a folder's files."""
    found = [split_in_name(name) or _by_difference(name.lower(), names) for name in names]
    if "train" not in found:
        return found
    letters = (re.sub(r"(set|data)$|[^a-z]", "", name.lower()) for name in names)
    return [
        split or _BESIDE_TRAIN.get(own) or _only(set(map(_BESIDE_TRAIN.get, _words(name))))
        for split, name, own in zip(found, names, letters, strict=True)
    ]


def _by_difference(name: str, names: Sequence[str]) -> str | None:
    """Of names that differ in nothing but a split, as mytrain and mytest do."""
    own = [split for split in _WORDS if split in name]
    if len(own) != 1:
        return None
    others = {name.replace(own[0], split) for split in _WORDS} - {name}
    return own[0] if any(other.lower() in others for other in names) else None


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def _only(splits: set[str | None]) -> str | None:
    found = splits - {None}
    return found.pop() if len(found) == 1 else None
