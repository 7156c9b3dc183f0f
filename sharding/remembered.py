"""The --column and --ignore-column flags that a task was sharded with.

`shard --add` keeps to them, and so does a model that is trained on the task.
"""

import itertools
import tarfile
from contextlib import suppress
from pathlib import Path

from ofax.common.files import write_json
from ofax.common.text import parse_json
from ofax.readers.fields.columns import Columns, Remembered
from sharding.record import decode_examples
from sharding.storage import Denied, Storage

COLUMNS = "columns.json"


def write_choices(folder: Path, columns: Columns, *, adding: bool) -> None:
    """Those of an addition are that table's own affair."""
    made = columns.remembered if adding and any(columns.remembered) else columns.stated
    if any(made):
        write_json(folder / COLUMNS, made._asdict())


def stored_choices(storage: Storage, task: str) -> Remembered | None:
    name = f"{task}/{COLUMNS}"
    try:
        return Remembered(**parse_json(storage.read(name).decode(), storage.url(name)))
    except (FileNotFoundError, Denied):  # Some buckets answer 403 for a file that they lack.
        return None


def read_choices(folder: Path) -> Remembered:
    if stored := stored_choices(Storage(str(folder.parent)), folder.name):
        return stored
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
