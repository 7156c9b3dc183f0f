"""A question as it comes over the wire, to `ofax serve` or to MLflow."""

import base64
import binascii
from collections.abc import Mapping
from typing import Any

from ofax.common.text import parse_json
from ofax.errors import OfaxError
from ofax.predict import make_example
from ofax.records import Example

MAX_CHARACTERS = 10_000
"""For the text and the choices together."""
MAX_BOXES = 100


def parse_request(fields: Mapping[str, Any]) -> Example:
    for name in ("task", "text"):
        if not isinstance(fields.get(name), str):
            raise OfaxError(f"The request needs a {name}, as a text.")
    choices, boxes = (_structure(fields, name) for name in ("choices", "boxes"))
    if len(fields["text"]) + len(str(choices or "")) > MAX_CHARACTERS:
        raise OfaxError(f"The text and choices exceed {MAX_CHARACTERS:,} characters. Shorten them.")
    if isinstance(boxes, dict) and len(boxes) > MAX_BOXES:
        raise OfaxError(f"There are over {MAX_BOXES} boxes. Keep those that the question needs.")
    return make_example(
        _image(fields.get("image")), fields["text"], fields["task"], choices or (), boxes or {}
    )


def _structure(fields: Mapping[str, Any], name: str) -> Any:
    """A table's cell holds a list or an object as JSON text."""
    value = fields.get(name)
    return parse_json(value, name) if isinstance(value, str) and value.strip() else value


def _image(value: Any) -> bytes:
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
