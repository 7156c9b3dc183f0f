"""A task of the user's own: a table of image, question, answer and explanation."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.readers.assets import NO_PICTURE, Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.pictures import asset_names, names_of, pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.layouts import split_named
from ofax.readers.rows import UNSPLIT, Dropped, Row, at_least_one
from ofax.readers.tables import find_tables
from ofax.readers.tables.chats import Turn
from ofax.readers.tables.table import Table
from ofax.records import Example


def read(
    task: str, sources: Sequence[Any], assets: Assets, split: str | None, reader: RowReader
) -> Iterator[Row | Dropped]:
    """`split` overrules those that the rows and the files' names give."""
    for table in find_tables(sources, reader.required("image", "question")):
        named = split or table.split()
        log.info(
            f"{table.name}: a table of the task {task}. Rows without a split of their own "
            + (f"go to {named}." if named else "are divided by image.")
        )
        first = None
        rows = explained = with_picture_column = 0
        for row in reader.read(at_least_one(table.rows, table.name), table.name):
            if isinstance(row, Dropped):
                yield row
                continue
            first = first or row
            whole = _row(task, row, reader, table, assets, split or _split(row, named))
            rows += 1
            explained += bool(whole.example.explanations)
            with_picture_column += "image" in row.headers
            yield whole
        if first and not (with_picture_column or reader.optional_pictures):
            raise OfaxError(f"{first.origin}: the image is missing. {first.hint('image')}")
        if explained < rows and named != "test":
            _warn_of_unexplained(table, rows, explained, reader)


def _split(row: TableRow, named: str | None) -> str:
    if "split" not in row.headers:
        return named or UNSPLIT
    return split_named(row.text("split")) or row.refuse("split", "train, val or test")


def _row(
    task: str, row: TableRow, reader: RowReader, table: Table, assets: Assets, split: str
) -> Row:
    asked = row.asked(task)
    answers = reader.answers(row)
    if not answers and split != "test":
        hint = "" if "answer" in reader.used else f" {row.hint('answer')}"
        raise OfaxError(f"{row.origin}: only a row of the test split may lack its answer.{hint}")
    pictures = pictures_in(row)
    names = asset_names(row, pictures, table, assets)
    if not names and not reader.optional_pictures:
        names = [NO_PICTURE]  # Sharding lists it with the pictures that cannot be read.
    if asked.boxes and not names:
        raise OfaxError(f"{row.origin}: it has boxes, and no picture. Take the boxes out.")
    image_name = names[0] if len(names) == 1 else tuple(names)
    example = dataclasses.replace(
        asked,
        id=row.own_id() or _hashed_id(image_name, asked, answers, row.explanations()),
        answers=dict.fromkeys(answers, 1.0),
        explanations=row.explanations(),
        file=names_of(pictures),
        columns=row.other_cells(reader.fields),
    )
    return Row(
        split,
        example,
        image_name,
        row.origin,
        id_within_split=True,
        may_share_id=isinstance(row.raw, Turn),
        alias=row.alias(),
    )


def _hashed_id(
    image_name: str | tuple[str, ...],
    asked: Example,
    answers: tuple[str, ...],
    explanations: tuple[str, ...],
) -> str:
    """Fingerprints depend on this spelling."""
    content = repr((image_name, asked.question, asked.choices, answers, explanations, asked.boxes))
    return hashlib.sha256((content + asked.context).encode()).hexdigest()[:12]


def _warn_of_unexplained(table: Table, rows: int, explained: int, reader: RowReader) -> None:
    warning = (
        f"{table.name}: {rows - explained:,} of {rows:,} rows have no explanation, and can teach "
        "only their answer."
    )
    if not explained:
        others = ", ".join(reader.unused) or "none"
        warning += f" If they are in another column ({others}), give --column explanation=NAME."
    log.warning(warning)
