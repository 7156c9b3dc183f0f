"""OpenAI's chat protocol, translated to the fields of POST /predict and back."""

import json
import time
import uuid
from collections.abc import Mapping
from itertools import groupby
from typing import Any, NamedTuple

from starlette.responses import JSONResponse, Response

from ofax.errors import OfaxError
from ofax.readers.fields.columns import EARLIER_TURNS
from ofax.readers.tables.chats import as_context

_OF_THE_ENVELOPE = ("model", "messages", "stream", "stream_options", "n")


class Wishes(NamedTuple):
    stream: bool
    usage_in_stream: bool


def wishes_of(body: Mapping[str, Any]) -> Wishes:
    options = body.get("stream_options")
    wants_usage = isinstance(options, dict) and options.get("include_usage") is True
    return Wishes(body.get("stream") is True, wants_usage)


def as_model(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": int(time.time()), "owned_by": "ofax"}


def usage(prompt_tokens: int, completion_tokens: int) -> dict[str, int]:
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return counts | {"total_tokens": sum(counts.values())}


def as_fields(body: Mapping[str, Any]) -> dict[str, Any]:
    """The last turn is the question, and those before it are its context. It is about the
    pictures of the latest turn that has any.
    """
    if body.get("n") not in (None, 1):
        raise OfaxError("This server gives one reply to a request. Leave out `n`.")
    if body.get("response_format") not in (None, {"type": "text"}):
        raise OfaxError(
            "This model replies in plain text, so leave out `response_format`. The reply has the "
            "fields `answer` and `explanation`."
        )
    messages = body.get("messages")
    if not (isinstance(messages, list) and messages and all(isinstance(m, dict) for m in messages)):
        raise OfaxError("The request needs `messages`: a list of turns.")
    if messages[-1].get("role") != "user":
        raise OfaxError("The last of the messages must be the user's question.")
    fields = {name: value for name, value in body.items() if name not in _OF_THE_ENVELOPE}
    said = [message for message in messages if message.get("role") in ("user", "assistant")]
    if len(said) < len(messages):
        fields["system messages"] = True  # No model here reads them, and the reply says so.
    if not fields.get("sample"):  # Clients send a seed as a matter of course.
        fields["seed without sample"] = fields.pop("seed", None)
    turns = [_read_turn(role, list(own)) for role, own in groupby(said, lambda m: m["role"])]
    if earlier := as_context((turn.role, turn.text) for turn in turns[:-1]):
        stated = fields.get("context")
        fields |= {"context": f"{stated}\n{earlier}"} if stated else {EARLIER_TURNS: earlier}
    pictures = next((turn.pictures for turn in reversed(turns) if turn.pictures), None)
    return fields | {"question": turns[-1].text.strip() or None, "image": pictures}


class _Turn(NamedTuple):
    role: str
    text: str
    pictures: list[str]


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _read_turn(role: str, messages: list[dict[str, Any]]) -> _Turn:
    """Messages of one role in a row are one turn."""
    texts, urls = [], []
    for part in (part for message in messages for part in _parts(message.get("content"))):
        match part:
            case {"type": "text", "text": str(text)}:
                texts.append(text)
            case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
                if not url.startswith("data:"):
                    raise OfaxError(
                        "This server fetches no address. Send a picture as a data: URL."
                    )
                urls.append(url)
            case _:
                raise OfaxError(
                    "A message's content must be a text, or parts of text and image_url."
                )
    return _Turn(role, "\n".join(texts), urls)


def as_completion(
    said: Mapping[str, Any], model: str, usage: Mapping[str, int], wishes: Wishes
) -> Response:
    """A batch ends as a whole, so a stream holds the reply in one piece."""
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
    caution = f"\n\nNeeds review. {said['unfamiliar']}" if "unfamiliar" in said else ""
    message = {"role": "assistant", "content": said["text"] + caution}  # A chat page shows no more.
    finish = "length" if said.get("cut") else "stop"
    if not wishes.stream:
        choice = {"index": 0, "message": message, "finish_reason": finish}
        return JSONResponse(
            {**head, "object": "chat.completion", "choices": [choice], "usage": usage, **said}
        )
    head["object"] = "chat.completion.chunk"
    chunks = [
        {**head, "choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}], **said},
    ]
    if wishes.usage_in_stream:
        chunks.append({**head, "choices": [], "usage": usage, **said})
    events = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
    return Response(events, media_type="text/event-stream")


def as_error(message: str, status: int) -> Response:
    code = "invalid_api_key" if status == 401 else None
    kind = "server_error" if status >= 500 else "invalid_request_error"
    error = {"message": message, "type": kind, "param": None, "code": code}
    return JSONResponse({"error": error}, status)
