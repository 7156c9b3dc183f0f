"""A user's row as a question for a model."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ofax.common.images import check_image
from ofax.errors import OfaxError
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.pictures import asset_name, picture_in
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Dropped
from ofax.readers.tables import find_tables
from ofax.records import Prompt
from ofax.tasks import get_task


@dataclass(frozen=True)
class Defaults:
    """What the caller gave for all rows. A row's own cell wins."""

    given_answer: str | None = None
    instruction: str | None = None


NO_DEFAULTS = Defaults()


@dataclass(frozen=True)
class TableQuestion:
    """Its picture stays on disk until it is needed."""

    row: TableRow
    image_name: str
    assets: Assets

    def image(self) -> bytes:
        with naming(self.row):
            if "image" not in self.row.headers:
                raise OfaxError(f"the image is missing. {self.row.hint('image')}")
            return self.assets.read(self.image_name)


def read_questions(
    sources: Sequence[Any], assets: Assets, reader: RowReader
) -> Iterator[TableQuestion]:
    for table in find_tables(sources, reader.required("image", "question")):
        for row in reader.read(table.rows, table.name):
            if isinstance(row, Dropped):
                raise OfaxError(f"{row.origin}: ofax cannot answer {row.reason}. Take them out.")
            yield TableQuestion(row, asset_name(picture_in(row), table, assets), assets)


def prompt_of(
    row: TableRow, task_name: str, image: bytes, defaults: Defaults = NO_DEFAULTS
) -> Prompt:
    """With every part checked."""
    example = dataclasses.replace(row.asked(task_name), image=image)
    given = row.one("given_answer") or defaults.given_answer
    instruction = row.one("instruction") or defaults.instruction
    with naming(row):
        task = get_task(task_name)
        task.check(example)
        check_image(image, "The image")
        given = task.given(example, given) if given else None
    return dataclasses.replace(
        task.prompt(example), given_answer=given, own_instruction=instruction
    )


@contextmanager
def naming(row: TableRow) -> Iterator[None]:
    """Adds the row's place to an error."""
    try:
        yield
    except OfaxError as error:
        raise OfaxError(f"{row.origin}: {error}") from None
