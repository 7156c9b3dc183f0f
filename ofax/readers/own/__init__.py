"""A task of the user's own: a table of image, question, answer and explanation."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from ofax.common.console import log
from ofax.common.images import encode_image
from ofax.errors import OfaxError
from ofax.readers.assets import Assets
from ofax.readers.layouts import split_named
from ofax.readers.own.answers import AnswerReader
from ofax.readers.own.cells import make_example
from ofax.readers.own.chats import is_chat, turns
from ofax.readers.own.columns import Columns, Named
from ofax.readers.own.tables import Table, find_tables
from ofax.readers.rows import UNSPLIT, Dropped, Fields, Row, at_least_one


def read(
    task: str,
    sources: Sequence[Any],
    assets: Assets,
    split: str | None = None,
    renames: Mapping[str, str] | None = None,
) -> Iterator[Row | Dropped]:
    """`renames` gives the column of a field, where its name does not show that."""
    columns = Columns(renames or {})
    for table in find_tables(task, sources, columns):
        named = split or table.split()
        log.info(
            f"{table.name}: a table of the task {task}. Rows without a split of their own "
            + (f"go to {named}." if named else "are divided by image.")
        )
        answers, seen = AnswerReader(), Counter[str]()
        for raw in at_least_one(table.rows, table.name):
            for flat in turns(raw) if is_chat(raw, columns) else [raw]:
                if isinstance(flat, Dropped):
                    yield flat
                    continue
                fields = columns.identify(flat)
                row = _row(task, fields, table, assets, answers, split, named)
                seen.update(
                    ["rows", *fields.headers, *["explained"] * bool(row.example.explanations)]
                )
                yield row
        if seen["rows"]:
            columns.require_renamed(seen, table.name)
        if seen["explained"] < seen["rows"] and named != "test":
            others = ", ".join(fields.others) or "none"
            remedy = f" If they are in another column ({others}), give --column explanation=NAME."
            log.warning(
                f"{table.name}: {seen['rows'] - seen['explained']:,} of {seen['rows']:,} rows have "
                "no explanation, and can teach only their answer."
                + remedy
                * (not seen["explained"])
            )


def _row(
    task: str,
    fields: Named,
    table: Table,
    assets: Assets,
    answers: AnswerReader,
    forced: str | None,
    named: str | None,
) -> Row:
    split = named or UNSPLIT
    if "split" in fields.values and not forced:
        split = split_named(fields.text("split")) or fields.refuse("split", "train, val or test")
    image, file = image_of(fields, table, assets)
    example = make_example(task, fields, image, answers)
    if not example.answers and split != "test":
        hint = "" if "answer" in fields.headers else f" {fields.hint('answer')}"
        raise OfaxError(f"{fields.origin}: only a row of the test split may lack its answer.{hint}")
    example = dataclasses.replace(example, file=file, columns=fields.kept_cells())
    return Row(split, example, image, fields.origin, id_within_split=True, alias=fields.alias())


def image_of(fields: Named, table: Table, assets: Assets) -> tuple[str, str]:
    """The name under which to read the picture, and the user's name for it if there is one."""
    value, file = fields.get("image"), ""
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, Mapping):  # As Hugging Face datasets hold a picture.
        file = value.get("path") or ""
        value = value.get("bytes") or file
    if isinstance(value, Image.Image):
        value = encode_image(value)
    if isinstance(value, bytes):
        return assets.keep(value), file
    name = Fields({"image": str(value) if isinstance(value, Path) else value}, fields.origin).text(
        "image"
    )
    if table.folder and (table.folder / name).is_file():  # Each split's folder may have a 1.jpg.
        return f"{table.folder.name}/{name}", name
    return name, name
