"""What every source is turned into: rows of named cells."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.csv_files import Columns, as_written, field_key
from ofax.errors import OfaxError
from ofax.readers.rows import Fields

WAY_OUT = (
    "Any form works if you load it yourself in Python, and pass it as a DataFrame or a list of "
    "dictionaries."
)


@dataclass(frozen=True)
class Table:
    name: str
    rows: Iterable[Fields]
    named_split: str | None = None
    unknown_split: str | None = None
    """A dataset's name for the split, if that is none of ours."""
    path: Path | None = None
    """Of its file, if it has one."""
    in_split_folder: bool = False
    """Each split has a folder of its own."""
    key: str | None = None
    """Where its rows stand in a JSON object that wraps them."""

    def split(self) -> str | None:
        if self.unknown_split:
            raise OfaxError(
                f"{self.name}: {self.unknown_split} is not train, val or test. Give --source that "
                "split's own files, and --split."
            )
        return self.named_split


def has_columns(names: Iterable[Any], required: Columns) -> bool:
    """Whether these names are a header: each required column stands under one of them."""
    keys = {field_key(as_written(name)) for name in names}
    return all(keys & set(map(field_key, spellings)) for spellings in required.values())
