"""Requests to a server that speaks OpenAI's chat protocol. docs/serving.md has the limits."""

import base64
import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import openai

from ofax.common.files import write_text
from ofax.common.images import portable
from ofax.common.privacy import without_secrets
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError

_RETRIES = 6
"""The library waits as long as a server asks, or else twice as long each time."""
_CHECK = "Check OPENAI_BASE_URL, OPENAI_API_KEY and the model's name."


@dataclass(frozen=True)
class Reply:
    text: str
    cut: bool
    tokens: list[tuple[str, float]]
    """With their log-probabilities, if the server gave one for each."""
    body: Mapping[str, Any]

    @classmethod
    def of(cls, body: Any) -> Self:
        choice = body["choices"][0]
        content = choice["message"].get("content") or ""
        text = content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
        listed = (choice.get("logprobs") or {}).get("content") or []
        tokens = [(str(token["token"]), token["logprob"]) for token in listed]
        is_whole = all(isinstance(value, int | float) and value <= 0 for _, value in tokens)
        text = text.encode(errors="replace").decode().strip()
        return cls(text, choice.get("finish_reason") == "length", tokens if is_whole else [], body)


class ChatClient:
    def __init__(self, model: str) -> None:
        address = os.environ.get("OPENAI_BASE_URL", "").strip()
        if not address.startswith(("http://", "https://")):
            raise OfaxError(
                f"openai:{model} is asked over the network, and pictures go only to an address "
                "that you set. Set OPENAI_BASE_URL, such as http://127.0.0.1:8000/v1."
            )
        self.model, self.address = model, without_secrets(address)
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
    def served_by_ofax(self) -> Mapping[str, Any]:
        """What `ofax serve` says of its model. Empty for any other server."""
        with self._explaining_failures():
            try:
                listed = self._client.with_options(max_retries=1).models.list()
            except openai.APIStatusError:  # Not every server lists its models.
                return {}
        models = getattr(listed, "data", None) or ()
        return next((model.to_dict() for model in models if model.owned_by == "ofax"), {})

    def chat(
        self,
        text: str,
        pictures: Sequence[bytes],
        worth_keeping: Callable[[str], object] = lambda _: True,
        **settings: Any,
    ) -> Reply:
        """The reply to one turn."""
        parts = [{"type": "image_url", "image_url": {"url": _url(each)}} for each in pictures]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
        request = {"model": self.model, "messages": messages, **settings}
        key = hashlib.sha256(json.dumps([self.address, request]).encode()).hexdigest()
        kept = self.replies / f"{key}.json" if self.replies else None
        if kept and kept.is_file():
            return Reply.of(read_stored_object(kept))
        with self._explaining_failures():
            body = self._send(request)
        try:
            reply = Reply.of(body)
        except (AttributeError, LookupError, TypeError):
            raise self._failure(f"{body}, which is no chat completion", _CHECK) from None
        if kept and worth_keeping(reply.text):
            write_text(kept, json.dumps(body))
        return reply

    def _send(self, request: Mapping[str, Any]) -> Any:
        wanted: dict[str, Any] = {"logprobs": True} if self._takes_logprobs else {}
        try:
            return self._client.chat.completions.with_raw_response.create(
                **request, **wanted
            ).http_response.json()
        except openai.APIStatusError as error:
            if not wanted or "logprobs" not in error.message:
                raise
            self._takes_logprobs = False
            return self._send(request)

    @contextmanager
    def _explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except json.JSONDecodeError:
            raise self._failure("something that is not JSON", _CHECK) from None
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            raise self._failure(error.message, "Correct the row, or take it out.") from None
        except (openai.RateLimitError, openai.InternalServerError) as error:
            remedy = "Try again later, or with a lower --batch-size."
            raise self._failure(error.message, remedy) from None
        except openai.APIError as error:
            raise self._failure(error.message, _CHECK) from None

    def _failure(self, said: str, remedy: str) -> OfaxError:
        """Some servers repeat a wrong key in their refusal."""
        said = said.replace(self._key, "[the key]") if self._key else said
        return OfaxError(f"Asking {self.model} at {self.address} gave: {said:.500}\n{remedy}")


def _url(picture: bytes) -> str:
    kind, data = portable(picture)
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
