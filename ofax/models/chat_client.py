"""Requests to a server that speaks OpenAI's chat protocol. docs/serving.md has the limits."""

import base64
import functools
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import openai

from ofax.common.files import write_json
from ofax.common.images import portable
from ofax.common.text import read_json_object
from ofax.errors import OfaxError
from ofax.tracking.store import without_password

_RETRIES = 6
"""The library waits as long as a server asks, or else twice as long each time."""


class ChatClient:
    def __init__(self, model: str) -> None:
        address = os.environ.get("OPENAI_BASE_URL", "").strip()
        if not address.startswith(("http://", "https://")):
            raise OfaxError(
                f"openai:{model} is asked over the network, and pictures go only to an address "
                "that you set. Set OPENAI_BASE_URL, such as http://127.0.0.1:8000/v1."
            )
        self.model, self.address = model, without_password(address)
        self.replies: Path | None = None
        """A folder that keeps each reply, so that no request is made twice."""
        self._key = os.environ.get("OPENAI_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise OfaxError("OPENAI_API_KEY holds characters that no key has. Set it again.")
        self._client = openai.OpenAI(
            base_url=address, api_key=self._key or "none", max_retries=_RETRIES
        )
        self._takes_logprobs = True

    @functools.cached_property
    def is_ofax(self) -> bool:
        """Whether the server is `ofax serve`, which takes a row's fields as they are."""
        with self._explaining_failures():
            try:
                listed = self._client.with_options(max_retries=1).models.list()
            except openai.APIStatusError:  # Not every server lists its models.
                return False
        return any(model.owned_by == "ofax" for model in listed.data or ())

    def chat(self, text: str, pictures: Sequence[bytes], **settings: Any) -> dict[str, Any]:
        """The reply to one turn, as the protocol's JSON."""
        parts = [{"type": "image_url", "image_url": {"url": _url(each)}} for each in pictures]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        request = {"model": self.model, "messages": messages, **settings}
        key = hashlib.sha256(json.dumps([self.address, request]).encode()).hexdigest()
        kept = self.replies / f"{key}.json" if self.replies else None
        if kept and kept.is_file():
            return read_json_object(kept)
        with self._explaining_failures():
            reply = self._send(request)
        if kept:
            write_json(kept, reply)
        return reply

    def _send(self, request: Mapping[str, Any]) -> dict[str, Any]:
        wanted: dict[str, Any] = {"logprobs": True} if self._takes_logprobs else {}
        try:
            reply = self._client.chat.completions.create(**request, **wanted)
        except openai.APIStatusError as error:
            if not wanted or "logprobs" not in error.message:
                raise
            self._takes_logprobs = False
            return self._send(request)
        if not getattr(reply, "choices", None):
            raise OfaxError(f"{self.address} sent no chat completion. Check OPENAI_BASE_URL.")
        return reply.to_dict(warnings=False)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except openai.APIError as error:
            # Some servers repeat a wrong key in their refusal.
            said = error.message.replace(self._key, "[the key]") if self._key else error.message
            raise OfaxError(
                f"{self.address} did not answer for {self.model}: {said:.500}\n"
                "Check OPENAI_BASE_URL, OPENAI_API_KEY and the model's name, and try again."
            ) from None


def _url(picture: bytes) -> str:
    kind, data = portable(picture)
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
