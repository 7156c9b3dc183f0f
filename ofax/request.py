"""A question as it comes over the wire, to `ofax serve` or to MLflow.

It is read as any row is, but never names a file: a request must not make the server read anything.
Registered models call `parse_request`, so its signature stays as it is.
"""

from collections.abc import Mapping
from typing import Any

from ofax.common.signatures import plain_type
from ofax.common.text import check_nesting
from ofax.errors import OfaxError
from ofax.models.options import GREEDY, Decoding
from ofax.models.traits import Traits
from ofax.predict import Question
from ofax.predict.prompter import Prompter
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_ASK
from ofax.readers.fields.pictures import pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import Defaults
from ofax.readers.rows import Fields
from ofax.records import MAX_BOXES, MAX_PICTURES

MAX_CHARACTERS = 10_000
"""For all of a request's texts together."""
MAX_RANKED = 100
MAX_VALUES = 50_000
_TEXTS = ("question", "context", "choices", "given_answer", "instruction")


def parse_request(
    fields: Mapping[str, Any],
    task: str | None = None,
    decoding: Decoding = GREEDY,
    *,
    optional_pictures: bool = False,
) -> Question:
    """For a model without lessons. `task` and `decoding` serve where the request has none."""
    prompter = Prompter(Traits())
    row = request_row(fields, prompter.reader())
    return question_of(row, prompter, decoding, task, optional_pictures=optional_pictures)


def request_row(fields: Mapping[str, Any], reader: RowReader) -> TableRow:
    given = {name: value for name, value in fields.items() if value is not None}
    check_nesting(given, "The request")
    if _count_values(given) > MAX_VALUES:
        raise OfaxError(
            f"The request holds over {MAX_VALUES:,} values. Send one row, with up to "
            f"{MAX_PICTURES} pictures and {MAX_CHARACTERS:,} characters."
        )
    return reader.row(Fields(given, "The request"))


def _count_values(value: Any) -> int:
    """A text may spell a list, so its separators count too."""
    if isinstance(value, str):
        return 1 + (sum(map(value.count, ", '\"")) if value.lstrip()[:1] in "[{" else 0)
    if not isinstance(value, dict | list):
        return 1
    items = value.values() if isinstance(value, dict) else value
    return len(value) if len(value) > MAX_VALUES else sum(map(_count_values, items))


def question_of(
    row: TableRow,
    prompter: Prompter,
    decoding: Decoding,
    task: str | None = None,
    *,
    optional_pictures: bool = False,
) -> Question:
    if "question" not in row.headers and not prompter.questions():
        raise OfaxError("The request needs a text: the question.")
    if sum(len(str(row.get(field) or "")) for field in _TEXTS) > MAX_CHARACTERS:
        raise OfaxError(f"The texts exceed {MAX_CHARACTERS:,} characters. Shorten them.")
    boxes = row.get("boxes")
    if len(boxes if isinstance(boxes, dict) else row.boxes()) > MAX_BOXES:
        raise OfaxError(f"There are over {MAX_BOXES} boxes. Keep those that the question needs.")
    own = {name: row.raw.get(name) for name in Decoding.model_fields if name in row.raw.values}
    decoding = decoding.overridden(own)
    if decoding.rank_answers and len(row.choices()) > MAX_RANKED:
        raise OfaxError(f"A request can rank at most {MAX_RANKED} choices. Send fewer.")
    optional_pictures |= prompter.traits.inputs.optional_pictures or row.raw.get("image") == []
    pictures = request_pictures(row, optional=optional_pictures)
    return Question(prompter.prompt(row, pictures, Defaults(task)), decoding)


def default_parameters(decoding: Decoding) -> dict[str, Any]:
    """MLflow's parameters must have a value. A flag has the model's own, and a number 0 for it."""
    kinds = {name: plain_type(field.annotation) for name, field in Decoding.fields().items()}
    flags = {name: getattr(decoding, name) for name, kind in kinds.items() if kind is bool}
    return {name: kind() for name, kind in kinds.items()} | flags | {"batch_size": 0}


def ignored_fields(row: TableRow) -> list[str]:
    return sorted(row.other_cells(TO_ASK).keys() - Decoding.model_fields.keys())


def request_pictures(row: TableRow, *, optional: bool = False) -> list[bytes]:
    pictures = [each.data for each in pictures_in(row, inline_only=True) if each.data]
    if not (pictures or optional):
        raise OfaxError("The request needs an image: the file's bytes in base64.")
    return pictures
