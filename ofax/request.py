"""A question as it comes over the wire, to `ofax serve` or to MLflow."""

import base64
import binascii
from collections.abc import Mapping
from typing import Any

from ofax.common.text import parse_json
from ofax.errors import OfaxError
from ofax.models.options import GREEDY, Decoding
from ofax.predict import Question, make_example, make_prompt

MAX_CHARACTERS = 10_000
"""For all of a request's texts together."""
MAX_BOXES = MAX_RANKED = 100
FIELDS = {"task", "text", "image", "choices", "boxes", "answer", "given_answer", "instruction"}
FIELDS |= Decoding.model_fields.keys()


def parse_request(
    fields: Mapping[str, Any], task: str | None = None, decoding: Decoding = GREEDY
) -> Question:
    """`task` and `decoding` serve where the request does not give its own."""
    fields = {"task": task, **{name: value for name, value in fields.items() if value is not None}}
    for name in ("task", "text"):
        if not isinstance(fields.get(name), str):
            raise OfaxError(f"The request needs a {name}, as a text.")
    choices, boxes = (_structure(fields, name) for name in ("choices", "boxes"))
    answer = fields.get("given_answer", fields.get("answer"))
    texts = (fields["text"], choices, answer, fields.get("instruction"))
    if sum(len(str(text or "")) for text in texts) > MAX_CHARACTERS:
        raise OfaxError(f"The text and choices exceed {MAX_CHARACTERS:,} characters. Shorten them.")
    if isinstance(boxes, dict) and len(boxes) > MAX_BOXES:
        raise OfaxError(f"There are over {MAX_BOXES} boxes. Keep those that the question needs.")
    own = {name: fields[name] for name in Decoding.model_fields if name in fields}
    decoding = decoding.overridden(own)
    example = make_example(
        request_image(fields.get("image")),
        fields["text"],
        fields["task"],
        choices or (),
        boxes or {},
    )
    if decoding.rank_answers and len(example.choices) > MAX_RANKED:
        raise OfaxError(f"A request can rank at most {MAX_RANKED} choices. Send fewer.")
    return Question(make_prompt(example, answer, fields.get("instruction")), decoding)


def _structure(fields: Mapping[str, Any], name: str) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    value = fields.get(name)
    return parse_json(value, name) if isinstance(value, str) and value.strip() else value


def request_image(value: Any) -> bytes:
    """Never a path or a URL: a request must not make the server read anything."""
    if not isinstance(value, str | bytes) or not value:
        raise OfaxError("The request needs an image: the file's bytes in base64.")
    data = value.encode(errors="replace") if isinstance(value, str) else value
    encoded = data.partition(b",")[2] if data.startswith(b"data:") else data
    try:
        return base64.b64decode(b"".join(encoded.split()), altchars=b"-_", validate=True)
    except binascii.Error:
        if isinstance(value, bytes):  # MLflow's server has decoded it already.
            return value
        raise OfaxError("The image is not base64. Send the file's bytes in base64.") from None
