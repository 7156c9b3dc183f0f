"""The questions of `predict --input`: a table's, or the model's own about each picture."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.jobs.settings import Predicting
from ofax.predict.prompter import Prompter
from ofax.readers.assets import Assets
from ofax.readers.fields import describe_columns
from ofax.readers.fields.row import TableRow
from ofax.readers.picture_folder import picture_rows
from ofax.readers.questions import TableQuestion, read_questions
from ofax.readers.rows import at_least_one
from ofax.readers.tables import as_sources, holds_tables


def read_input(
    source: Path, settings: Predicting, prompter: Prompter, asked: Mapping[str, Any]
) -> list[TableQuestion]:
    """`asked` are cells for every row, by field."""
    knows_what_to_ask = "question" in asked or bool(prompter.questions(settings.task))
    is_of_pictures = source.is_dir() and ("question" in asked or not holds_tables(source))
    pictures = picture_rows(source) if is_of_pictures else []
    if pictures and not knows_what_to_ask:
        raise OfaxError(
            f"{source} holds pictures, and this model has no fixed questions. Give one with --text."
        )
    assets = Assets(as_sources(settings.images) or [source if source.is_dir() else source.parent])
    reader = prompter.reader(
        settings.column,
        settings.ignore_column,
        settings.task,
        strict=True,
        optional_pictures=settings.optional_pictures or None,
    )
    rows = read_questions(
        [pictures or source], assets, reader, needs_question=not knows_what_to_ask
    )
    questions = prompter.as_trained(list(at_least_one(rows, source)), reader)
    found = f"{source} holds {len(pictures):,} picture(s)."
    log.info(found if pictures else describe_columns(reader.used, reader.unused))
    for question in questions if pictures else ():
        question.row.origin = question.row.raw.origin = str(source / question.row.one("image"))
    return [
        dataclasses.replace(question, row=row)
        for question in questions
        for row in prompter.each_question(_with_cells(question.row, asked), settings.task)
    ]


def _with_cells(row: TableRow, cells: Mapping[str, Any]) -> TableRow:
    for field, cell in cells.items():
        if field in row.headers:
            raise OfaxError(
                f"{row.origin}: both the column {row.header(field)} and a flag give the {field}. "
                f"Drop the flag, or give --ignore-column {row.header(field)}."
            )
        row = row.adding(field, cell)
    return row
