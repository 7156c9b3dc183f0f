"""The --column and --ignore-column flags that a task was sharded with, which --add keeps to."""

import itertools
import tarfile
from contextlib import suppress
from pathlib import Path

from ofax.common.files import write_json
from ofax.common.text import read_stored_object
from ofax.readers.fields.columns import Columns, Remembered
from sharding.record import decode_examples

COLUMNS = "columns.json"


def write_choices(folder: Path, columns: Columns, *, adding: bool) -> None:
    """Those of an addition are that table's own affair."""
    made = columns.remembered if adding and any(columns.remembered) else columns.stated
    if any(made):
        write_json(folder / COLUMNS, made._asdict())


def read_choices(folder: Path) -> Remembered:
    if (folder / COLUMNS).exists():
        return Remembered(**read_stored_object(folder / COLUMNS))
    return Remembered({}, sorted({"context", "instruction"} & _kept_columns(folder)))


def _kept_columns(folder: Path) -> set[str]:
    """Shards without that file show by their first rows which columns were hidden."""
    names: set[str] = set()
    for path in folder.glob("*-000000.tar"):
        with suppress(tarfile.TarError, ValueError), tarfile.open(path, "r:") as archive:
            for member in itertools.islice(archive, 100):
                if member.name.endswith(".json") and (content := archive.extractfile(member)):
                    examples = decode_examples("", {"json": content.read()})
                    names.update(name for example in examples for name in example.columns)
    return names
