"""Conversations in the forms of LLaVA and ShareGPT. Each question and its reply become a row."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ofax.readers.own.columns import Columns
from ofax.readers.rows import Dropped, Fields, is_text
from ofax.tasks.base import BECAUSE

_KEYS = ("conversations", "messages")
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}


def is_chat(row: Fields, columns: Columns) -> bool:
    has_turns = any(isinstance(row.get(key), list) for key in _KEYS)
    return has_turns and not columns.matches("question", row.values)


def turns(chat: Fields) -> Iterator[Fields | Dropped]:
    key = next(key for key in _KEYS if isinstance(chat.get(key), list))
    rest = {name: value for name, value in chat.values.items() if name != key}
    pictures = rest.get("image") or rest.get("images")
    if ("image" in rest or "images" in rest or "id" in rest) and (
        not pictures or (isinstance(pictures, list) and len(pictures) > 1)
    ):
        yield Dropped("chats without exactly one picture")
        return
    said = []
    for turn in chat.get(key):
        turn = Fields(turn, chat.origin)
        role = turn.get("from") or turn.get("role")
        if role == "system":
            rest["system"] = _text(turn)
        else:
            said.append((_ROLES.get(role), _text(turn)))
    if not said or any(role != ("user", "assistant")[n % 2] for n, (role, _) in enumerate(said)):
        chat.refuse(key, "turns of the user and the assistant, one after the other")
    texts = [text for _, text in said]
    for number, start in enumerate(range(0, len(texts), 2), 1):
        row = {**rest, "question": re.sub(r"\s*<image>\s*", " ", texts[start])}
        row["answer text"], row["explanation"] = _divide("".join(texts[start + 1 : start + 2]))
        if len(texts) > 2 and "id" in row:
            row["id"] = f"{chat.id('id')}#{number}"
        yield Fields(row, f"{chat.origin}, question {number}" if len(texts) > 2 else chat.origin)


def _text(turn: Fields) -> str:
    name = "value" if "value" in turn.values else "content"
    content: Any = turn.get(name)
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        content = " ".join(part.get("text") or "" for part in content)
    if not is_text(content):
        turn.refuse(name, "a text")
    return content


def _divide(reply: str) -> tuple[str, str]:
    """At the first "because", unless the reply starts with it. Without one, all is answer."""
    answer, *reason = BECAUSE.split(reply, 1)
    return (answer.rstrip(", "), "".join(reason)) if answer.strip(", \n") else (reply, "")
