"""The list of rows that training leaves out: a CSV with the columns task and id."""

from collections.abc import Iterable
from pathlib import Path

from ofax.common.csv_files import format_table, from_cell, read_table
from ofax.common.files import write_text
from ofax.common.text import first_characters
from ofax.errors import OfaxError


def write_exclusions(path: Path, rows: Iterable[tuple[str, str]]) -> None:
    if path.is_file() and first_characters(path).partition("\n")[0] not in ("", "task,id"):
        raise OfaxError(f"{path} holds something else than a list of rows. Choose another file.")
    write_text(path, format_table(["task", "id"], rows))


def read_exclusions(path: Path) -> dict[str, set[str]]:
    ids: dict[str, set[str]] = {}
    for _, cells in read_table(path, {"task": ("task",), "id": ("id",)}):
        ids.setdefault(cells["task"].strip().lower(), set()).add(from_cell(cells["id"].strip()))
    return ids
