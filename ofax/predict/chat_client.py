"""Asks a server of OpenAI's chat protocol, in the form that it takes. See docs/openai.md."""

import base64
import functools
import hashlib
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from ofax.common.console import log
from ofax.common.files import write_text
from ofax.common.images import media_type
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.predict.chat_reply import Reply
from ofax.predict.chat_transport import CHECK, Rejected, Transport

THINKING_TOKENS = 8192
"""What a model that thinks first gets, beside the limit on its reply."""
_IN_PLACE_OF = {
    "max_tokens": "max_completion_tokens",
    "max_completion_tokens": None,
    "temperature": None,
    "logprobs": None,
    "seed": None,
}
"""The fields that a server may refuse, each with what is then sent."""
_TOO_LONG = re.compile("too (large|long)|context (length|window)|exceed", re.IGNORECASE)
_REFUSED = "refused_by_the_server"


class ChatClient:
    def __init__(self, name: str) -> None:
        """`name` may end in fields for every request, as in NAME?reasoning_effort=low."""
        self.model, _, query = name.partition("?")
        self._stated = _as_fields(query)
        self._transport = Transport(self.model)
        self.address = self._transport.address
        self.replies: Path | None = None
        """A folder that keeps each reply, so that no request is made twice."""
        self.refused: set[str] = set()
        self.job = threading.local()
        """Each thread's event `stopped` ends its retries."""
        self._thinks = False
        self._tell_once = functools.cache(log.info)

    @functools.cached_property
    def served_by_ofax(self) -> Mapping[str, Any]:
        """What `ofax serve` says of its model. Empty for any other server."""
        return next((m for m in self._transport.models() if m.get("owned_by") == "ofax"), {})

    def chat(
        self,
        text: str,
        pictures: Sequence[bytes],
        fields: Mapping[str, Any],
        worth_keeping: Callable[[Reply], object] = lambda _: True,
    ) -> Reply:
        """The reply to one turn."""
        parts = [{"type": "image_url", "image_url": {"url": _url(each)}} for each in pictures]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        request = {"model": self.model, "messages": messages, **fields}
        asked = [self.address, self.served_by_ofax.get("digest"), request, self._stated]
        key = hashlib.sha256(json.dumps(asked).encode()).hexdigest()
        kept = self.replies / f"{key}.json" if self.replies else None
        if kept and kept.is_file():
            reply = Reply.of(read_stored_object(kept))
            self._note_refused(reply.body.get(_REFUSED, ()))
            return reply
        reply = self._with_room_to_think(request)
        if kept and worth_keeping(reply):
            write_text(kept, json.dumps({**reply.body, _REFUSED: sorted(self.refused)}))
        return reply

    def _with_room_to_think(self, request: Mapping[str, Any]) -> Reply:
        if not self._thinks or "max_tokens" not in request:
            reply = self._as_it_takes_it(request)
            if not (reply.cut and reply.thought and "max_tokens" in request):
                return reply
            self._thinks = True
            self._tell_once(f"{self.model} thinks first, and gets {THINKING_TOKENS:,} more tokens.")
        return self._as_it_takes_it(
            {**request, "max_tokens": request["max_tokens"] + THINKING_TOKENS}
        )

    def _as_it_takes_it(self, request: Mapping[str, Any]) -> Reply:
        """A field counts as refused only once the server has answered without it."""
        refused = set(self.refused)
        is_of_this_row = False
        while True:
            sent = _without(request, refused) | self._stated
            try:
                body = self._transport.send(sent, self.job.stopped)
                break
            except Rejected as rejection:
                named = set(re.findall(r"\w+", rejection.said.lower()))
                blamed = named & _IN_PLACE_OF.keys() & sent.keys() - self._stated.keys()
                if not blamed:
                    raise
                refused |= blamed
                is_of_this_row |= bool(_TOO_LONG.search(rejection.said))
        if not is_of_this_row:
            self._note_refused(refused)
        try:
            return Reply.of(body)
        except (AttributeError, LookupError, TypeError, ValueError):
            said = f"{body}, which is no chat completion"
            raise OfaxError(self._transport.complaint(said, CHECK)) from None

    def _note_refused(self, fields: Iterable[str]) -> None:
        self.refused = self.refused | set(fields)
        for field in fields:
            instead = f"with {_IN_PLACE_OF[field]}" if _IN_PLACE_OF[field] else "without it"
            self._tell_once(f"{self.model} refuses {field}, and is asked {instead}.")


def _without(request: Mapping[str, Any], refused: set[str]) -> dict[str, Any]:
    sent = dict(request)
    for field, other in _IN_PLACE_OF.items():
        if field in refused and field in sent:
            value = sent.pop(field)
            if other:
                sent[other] = value
    return sent


def _as_fields(query: str) -> dict[str, Any]:
    """A value is JSON, or else a text. A dot in a name nests it."""
    fields: dict[str, Any] = {}
    for name, value in parse_qsl(query, keep_blank_values=True):
        *outer, last = name.split(".")
        holder = functools.reduce(lambda within, key: within.setdefault(key, {}), outer, fields)
        if not value or not isinstance(holder, dict):
            raise OfaxError(
                f"{name!r} in the model's name needs one value, as in NAME?{name}=VALUE."
            )
        holder[last] = value
        with suppress(ValueError):
            holder[last] = json.loads(value)
    return fields


def _url(picture: bytes) -> str:
    return f"data:{media_type(picture)};base64,{base64.b64encode(picture).decode()}"
