"""Which split a cell, a file, a folder or a sheet names."""

import re
from collections.abc import Sequence

_WORDS = {
    "train": "train|training",
    "val": "val|dev|valid|validation",
    "test": "test|testing|valtest",
}
_ENDING = r"(?:[ _-]?(?:set|data|dataset|split)s?)?"
_BESIDE_TRAIN = {
    "train": "train",
    "val": "val(?!u)|dev(?!i)",
    "test": "(?<!la)test|h[oe]ld.?out",
}
"""Found anywhere in a name, as in mytest and eval. Such a name means a split only among others."""


def split_named(text: str) -> str | None:
    """Of a text that is nothing but a split's name."""
    for split, words in _WORDS.items():
        if re.fullmatch(f"(?:{words}){_ENDING}", text.strip(), re.IGNORECASE):
            return split
    return None


def split_in_name(name: str) -> str | None:
    """Of a name that has one split among its words, as trainset, vqaTest and val_x have."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return _only({split_named(word) for word in words})


def splits_in_names(names: Sequence[str]) -> list[str | None]:
    """Of names that stand together, such as a folder's files."""
    loose = [
        _only({split for split, part in _BESIDE_TRAIN.items() if re.search(part, name.lower())})
        for name in names
    ]
    are_splits = "train" in loose and bool({"val", "test"} & set(loose))
    return [
        split_in_name(name) or (guess if are_splits else None)
        for name, guess in zip(names, loose, strict=True)
    ]


def _only(splits: set[str | None]) -> str | None:
    found = splits - {None}
    return found.pop() if len(found) == 1 else None
