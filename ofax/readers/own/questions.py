"""A table of questions that have no answers yet, as `ofax predict --input` takes it."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ofax.readers.assets import Assets
from ofax.readers.own import image_of
from ofax.readers.own.cells import boxes_of
from ofax.readers.own.columns import Columns, as_json
from ofax.readers.own.lists import several
from ofax.readers.own.tables import find_tables
from ofax.readers.rows import at_least_one
from ofax.records import Box


@dataclasses.dataclass(frozen=True)
class Asked:
    origin: str
    cells: dict[str, Any]
    """The whole row, under its own headers."""
    image: str
    """The name under which the assets have its picture."""
    question: str
    choices: tuple[str, ...]
    boxes: dict[str, Box]


def read_questions(
    sources: Sequence[Any], assets: Assets, renames: Mapping[str, str]
) -> Iterator[Asked]:
    columns = Columns(renames)
    for table in find_tables("The input", sources, columns):
        seen = Counter[str]()
        for raw in at_least_one(table.rows, table.name):
            fields = columns.identify(raw)
            seen.update(list(fields.headers))
            question, choices = fields.text("question"), several(fields, "choices", "|")
            cells = {str(name): as_json(value) for name, value in raw.values.items()}
            boxes = boxes_of(fields, " ".join([question, *choices]))
            image = image_of(fields, table, assets)[0]
            yield Asked(raw.origin, cells, image, question, choices, boxes)
        columns.require_renamed(seen, table.name)
