"""A user's row as a question for a model."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ofax.common.images import MAX_PIXELS, check_image, count_pixels, upright_size
from ofax.errors import OfaxError, naming
from ofax.readers.assets import NO_PICTURE, Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.pictures import asset_names, pictures_in, refuse_other_pictures
from ofax.readers.fields.row import TableRow
from ofax.readers.tables import find_tables
from ofax.records import Example, Prompt
from ofax.tasks import get_task


@dataclass(frozen=True)
class Defaults:
    """What the caller gave for all rows. A row's own cell wins."""

    task: str | None = None
    given_answer: str | None = None
    instruction: str | None = None


@dataclass(frozen=True)
class TableQuestion:
    """Its pictures stay on disk until they are needed."""

    row: TableRow
    image_names: list[str]
    assets: Assets
    split: str | None
    """That which the name of its file or its sheet gives."""

    def pictures(self) -> list[bytes]:
        with naming(self.row.origin):
            if self.image_names == [NO_PICTURE] and "image" not in self.row.headers:
                raise OfaxError(f"the image is missing. {self.row.hint('image')}")
            return list(map(self.assets.read, self.image_names))


def read_questions(
    sources: Sequence[Any], assets: Assets, reader: RowReader, *, needs_question: bool = True
) -> Iterator[TableQuestion]:
    required = reader.required("image", "question") if needs_question else reader.required("image")
    for table in find_tables(sources, required):
        for row in reader.read(table.rows, table.name):
            names = asset_names(row, pictures_in(row), table, assets)
            if "image" in row.headers or reader.optional_pictures:
                refuse_other_pictures(row, names, assets)
            names = names or ([] if reader.optional_pictures else [NO_PICTURE])
            yield TableQuestion(row, names, assets, table.named_split)
    reader.columns.require_ignored()


def prompt_of(example: Example, given_answer: str, defaults: Defaults) -> Prompt:
    """With every part checked."""
    task = get_task(example.task)
    task.check(example)
    for data in example.pictures:
        check_image(data, "The image")
    if count_pixels(example.pictures) > MAX_PIXELS:
        raise OfaxError(f"The pictures have over {MAX_PIXELS:,} pixels in all. Scale them down.")
    _check_boxes(example)
    given = given_answer or defaults.given_answer
    return dataclasses.replace(
        task.prompt(example),
        given_answer=task.given(example, given) if given else None,
        own_instruction=example.instruction or defaults.instruction,
    )


def _check_boxes(example: Example) -> None:
    """One that only juts out is trimmed."""
    if not example.boxes:
        return
    if not example.image:
        raise OfaxError("It has boxes, and no picture. Take the boxes out.")
    width, height = upright_size(example.image)
    for name, (left, top, right, bottom) in example.boxes.items():
        if left >= width or top >= height or right <= 0 or bottom <= 0:
            raise OfaxError(
                f"The box of {name} lies outside the picture, which is {width} x {height}."
            )
