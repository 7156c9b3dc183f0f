"""Chats, as LLaVA, ShareGPT and OpenAI write them. Each question and its reply are a row."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ofax.readers.rows import Dropped, Fields, is_text
from ofax.readers.tables.replies import divide
from ofax.records import MAX_PICTURES

_KEYS = ("conversations", "messages")
_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
_NAMED_PICTURE = re.compile(r"(?:Picture \d+:\s*)?<img>(.*?)</img>")


class Turn(Fields):
    """A row that was made from a chat. Chats about one picture often share their id."""


@dataclass(frozen=True)
class _Message:
    role: str | None
    text: str
    pictures: list[Any]
    reasoning: str


def has_turns(row: Mapping[str, Any]) -> bool:
    return any(isinstance(row.get(key), list) for key in _KEYS)


def turns(
    chat: Fields, picture_column: str | None, counts: range, *, in_messages: bool = False
) -> Iterator[Turn | Dropped]:
    """`counts` are the numbers of pictures that are wanted. `in_messages` says that the user named
    the messages as the pictures' column.
    """
    key = next(key for key in _KEYS if isinstance(chat.get(key), list))
    rest = {name: value for name, value in chat.values.items() if name != key}
    said = []
    for message in (_message(Fields(turn, chat.origin)) for turn in chat.get(key)):
        if message.role == "system":
            rest["system"] = message.text
        else:
            said.append(message)
    pictures = rest.get(picture_column or "")
    if not pictures and (named := [each for message in said for each in message.pictures]):
        pictures = rest[picture_column or "image"] = named
    if in_messages:
        rest.setdefault(key, None)
    count = len(pictures) if isinstance(pictures, list) else int(bool(pictures))
    if count > MAX_PICTURES:
        yield Dropped(f"chats with over {MAX_PICTURES} pictures", chat.origin)
        return
    if (picture_column or pictures or "id" in rest) and count not in counts:
        named_by = picture_column or key
        flag = f"--column image={named_by}" if count else "--optional-pictures"
        yield Dropped(f"chats without exactly one picture (to keep them, give {flag})", chat.origin)
        return
    if not said or any(m.role != ("user", "assistant")[n % 2] for n, m in enumerate(said)):
        chat.refuse(key, "turns of the user and the assistant, one after the other")
    questions = said[::2]
    replies = [*said[1::2], _Message("assistant", "", [], "")]  # The last may be unanswered.
    for number, (question, reply) in enumerate(zip(questions, replies, strict=False), 1):
        answer, reason = divide(reply.text)
        row = {**rest, "question": re.sub(r"\s*<image>\s*", " ", question.text).strip()}
        row |= {"answer text": answer, "explanation": (reason or reply.reasoning).strip()}
        if len(questions) == 1:
            yield Turn(row, chat.origin)
            continue
        if "id" in row:
            row["id"] = f"{chat.id('id')}#{number}"
        yield Turn(row, f"{chat.origin}, question {number}")


def _message(turn: Fields) -> _Message:
    name = "value" if "value" in turn.values else "content"
    content: Any = turn.get(name)
    pictures = []
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        pictures = list(filter(None, map(_picture_in, content)))
        content = " ".join(part.get("text") or "" for part in content)
    if not is_text(content):
        turn.refuse(name, "a text")
    pictures += _NAMED_PICTURE.findall(content)
    role = turn.get("from") or turn.get("role")
    reasoning = turn.get("reasoning_content") or turn.get("thinking")
    return _Message(
        role if role == "system" else _ROLES.get(str(role)),
        _NAMED_PICTURE.sub("<image>", content),
        pictures,
        reasoning if is_text(reasoning) else "",
    )


def _picture_in(part: Mapping[str, Any]) -> Any:
    if "image" not in str(part.get("type", "image")):
        return None
    picture = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
    return picture["url"] if isinstance(picture, Mapping) and "url" in picture else picture
