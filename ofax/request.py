"""A question as it comes over the wire, to `ofax serve` or to MLflow.

It is read as any row is, but never names a file: a request must not make the server read anything.
Registered models call `parse_request`, so its signature stays as it is.
"""

from collections.abc import Mapping
from typing import Any

from ofax.common.text import check_nesting
from ofax.errors import OfaxError
from ofax.models.options import GREEDY, Decoding
from ofax.predict import Question
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_ASK
from ofax.readers.fields.pictures import pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import Defaults, prompt_of
from ofax.readers.rows import Fields

MAX_CHARACTERS = 10_000
"""For all of a request's texts together."""
MAX_BOXES = MAX_RANKED = 100


def _row(fields: Mapping[str, Any]) -> TableRow:
    given = {name: value for name, value in fields.items() if value is not None}
    check_nesting(given, "The request")
    return RowReader(TO_ASK, strict=False).row(Fields(given, "The request"))


def parse_request(
    fields: Mapping[str, Any],
    task: str | None = None,
    decoding: Decoding = GREEDY,
    *,
    optional_pictures: bool = False,
) -> Question:
    """`task` and `decoding` serve where the request does not give its own."""
    row = _row(fields)
    task = row.one("task").lower() or task
    if not task:
        raise OfaxError("The request needs a task, as a text.")
    if "question" not in row.headers:
        raise OfaxError("The request needs a text: the question.")
    texts = map(
        row.get, ("question", "context", "choices", "given_answer", "answer", "instruction")
    )
    if sum(len(str(text or "")) for text in texts) > MAX_CHARACTERS:
        raise OfaxError(f"The texts exceed {MAX_CHARACTERS:,} characters. Shorten them.")
    boxes = row.get("boxes")
    if len(boxes if isinstance(boxes, dict) else row.boxes()) > MAX_BOXES:
        raise OfaxError(f"There are over {MAX_BOXES} boxes. Keep those that the question needs.")
    own = {name: row.raw.get(name) for name in Decoding.model_fields if name in row.raw.values}
    decoding = decoding.overridden(own)
    if decoding.rank_answers and len(row.choices()) > MAX_RANKED:
        raise OfaxError(f"A request can rank at most {MAX_RANKED} choices. Send fewer.")
    # Only here does `answer` mean one to explain. And only JSON can ask for an empty instruction.
    defaults = Defaults(
        given_answer=row.one("answer") if "answer" in row.raw.values else None,
        instruction="" if fields.get("instruction") == "" else None,
    )
    pictures = request_pictures(fields, optional=optional_pictures or fields.get("image") == [])
    return Question(prompt_of(row, task, pictures, defaults), decoding)


def ignored_fields(fields: Mapping[str, Any]) -> list[str]:
    unused = _row(fields).other_cells(TO_ASK).keys()
    return sorted(unused - Decoding.model_fields.keys() - {"answer"})


def request_pictures(fields: Mapping[str, Any], *, optional: bool = False) -> list[bytes]:
    pictures = [each.data for each in pictures_in(_row(fields), inline_only=True) if each.data]
    if not (pictures or optional):
        raise OfaxError("The request needs an image: the file's bytes in base64.")
    return pictures
