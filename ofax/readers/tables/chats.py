"""Chats, as LLaVA, ShareGPT and OpenAI write them. Each question and its reply are a row, and the
turns before them are its context.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ofax.errors import OfaxError
from ofax.readers.rows import Fields, is_text
from ofax.replies.forgiving import read_any

_KEYS = ("conversations", "messages")
_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_PLACEHOLDER = re.compile(r"\s*(?:<image>|(?:Picture \d+:\s*)?<img>(.*?)</img>)\s*")
_OF_THE_LAST_QUESTION = ("answer", "explanation", "choices", "boxes")


class Turn(Fields):
    """A row that was made from a chat. Chats about one picture often share their id."""

    def __init__(self, values: Any, origin: str, chat: str, *, follows: bool) -> None:
        super().__init__(values, origin)
        self.chat = chat
        """Where the whole chat stands."""
        self.follows = follows
        """Its context holds earlier turns."""


@dataclass(frozen=True)
class _Message:
    role: str | None
    text: str = ""
    pictures: tuple[Any, ...] = ()
    """None stands for the next of the chat's own list."""
    reasoning: str = ""


def as_context(turns: Iterable[tuple[str, str]]) -> str:
    """Earlier turns, each a role and its text, as a model reads them."""
    return "\n".join(f"{role.capitalize()}: {text.strip()}" for role, text in turns if text.strip())


def _listed(value: Any) -> list[Any] | None:
    """A DataFrame holds a list as an array, and a CSV as a text."""
    if isinstance(value, str) and re.match(r'\s*\[\s*\{\s*"', value):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return list(value) if isinstance(value, list | tuple | np.ndarray) else None


def has_turns(row: Mapping[str, Any]) -> bool:
    return any(_listed(row.get(key)) is not None for key in _KEYS)


def turns(
    chat: Fields, columns: Mapping[str, Any], pictures: Sequence[Any] | None
) -> Iterator[Turn]:
    """`columns` says where each field stands, or is to stand. `pictures` are those beside the
    messages, or None if they stand in several columns and so belong to every question.
    """
    key = next(key for key in _KEYS if _listed(chat.get(key)) is not None)
    beside = {name: value for name, value in chat.values.items() if name != key}
    messages = [_message(Fields(each, chat.origin)) for each in _listed(chat.get(key)) or ()]
    if system := [message.text for message in messages if message.role == "system"]:
        beside["system"] = "\n".join(system)
    said = _alternating([message for message in messages if message.role != "system"])
    if not said or any(m.role != ("user", "assistant")[n % 2] for n, m in enumerate(said)):
        chat.refuse(key, "turns of the user and the assistant, with the user's first")
    questions = said[::2]
    replies = [*said[1::2], _Message("assistant")]  # The last may be unanswered.
    shown = _pictures_of_each(chat, said, pictures or ())
    for place, question in enumerate(questions):
        row = dict(beside)
        if question is not questions[-1]:
            row |= dict.fromkeys(row.keys() & map(columns.get, _OF_THE_LAST_QUESTION))
        if pictures is not None and shown[place]:
            row[columns["image"]] = shown[place][0] if len(shown[place]) == 1 else shown[place]
        row[columns["question"]] = question.text
        _add_reply(row, replies[place], columns)
        if place:
            earlier = as_context((str(each.role), each.text) for each in said[: 2 * place])
            own = row.get(columns["context"])
            row[columns["context"]] = f"{own}\n{earlier}" if _is_filled(own) else earlier
        origin = chat.origin
        if len(questions) > 1:
            origin += f", question {place + 1}"
            if columns["id"] in beside:
                row[columns["id"]] = f"{chat.id(columns['id'])}#{place + 1}"
        yield Turn(row, origin, chat.origin, follows=place > 0)


def _is_filled(cell: Any) -> bool:
    return cell is not None and str(cell).strip() not in ("", "nan", "[]")


def _add_reply(row: dict[Any, Any], reply: _Message, columns: Mapping[str, Any]) -> None:
    """A column beside the chat wins, and the reply is then kept as a column too."""
    answer, reason = read_any(reply.text)
    parts = {"answer": answer, "explanation": (reason or reply.reasoning).strip()}
    for field, text in parts.items():
        if not _is_filled(row.get(columns[field])):
            row[columns[field]] = text
        elif text and text != str(row[columns[field]]):
            row.setdefault("reply", reply.text)


def _alternating(messages: Sequence[_Message]) -> list[_Message]:
    """Messages of one role in a row are one turn."""
    merged = []
    for role, group in itertools.groupby(messages, lambda message: message.role):
        parts = list(group)
        merged.append(
            _Message(
                role,
                "\n".join(part.text for part in parts if part.text),
                tuple(picture for part in parts for picture in part.pictures),
                " ".join(part.reasoning for part in parts),
            )
        )
    return merged


def _pictures_of_each(
    chat: Fields, said: Sequence[_Message], listed: Sequence[Any]
) -> list[list[Any]]:
    """A question is about its own turn's pictures, or else about the latest before it."""
    if any(reply.pictures for reply in said[1::2]):
        raise OfaxError(f"{chat.origin}: a reply holds a picture. Put it in a question.")
    places = [question.pictures for question in said[::2]]
    marked = [picture for own in places for picture in own]
    if listed and any(picture is not None for picture in marked):
        if len(listed) != len(marked):
            raise OfaxError(
                f"{chat.origin} has pictures both in its messages and beside them. Keep one kind."
            )
    elif listed and len(listed) != len(marked):
        if len(listed) > 1 and len(places) > 1 and any(places[1:]):
            raise OfaxError(
                f"{chat.origin} has {len(listed)} pictures, and marks {len(marked)} places with "
                "<image>. Mark each picture in the turn that shows it."
            )
        return [list(listed)] * len(places)
    waiting = iter(listed)
    shown: list[list[Any]] = [[]]
    for own in places:
        found = [next(waiting, picture) for picture in own]
        shown.append([each for each in found if each is not None] or shown[-1])
    return shown[1:]


def _message(turn: Fields) -> _Message:
    name = "value" if "value" in turn.values else "content"
    content: Any = turn.get(name)
    pictures = []
    parts = None if isinstance(content, str) else _listed(content)
    if parts is not None and all(isinstance(part, Mapping) for part in parts):
        if not all(_is_picture(part) or part.get("text") is not None for part in parts):
            turn.refuse(name, "made of texts and pictures")
        pictures = [_picture_in(part) for part in parts if _is_picture(part)]
        content = " ".join(str(part.get("text") or "") for part in parts)
    if not is_text(content):
        turn.refuse(name, "a text")
    pictures = pictures or [found or None for found in _PLACEHOLDER.findall(content)]
    reasoning = turn.get("reasoning_content") or turn.get("thinking")
    return _Message(
        _ROLES.get(str(turn.get("from") or turn.get("role"))),
        _PLACEHOLDER.sub(" ", content).strip(),
        tuple(pictures),
        reasoning if is_text(reasoning) else "",
    )


def _is_picture(part: Mapping[str, Any]) -> bool:
    if part.get("type"):
        return "image" in str(part["type"])
    return _picture_in(part) is not None


def _picture_in(part: Mapping[str, Any]) -> Any:
    picture = next(filter(None, map(part.get, ("image", "image_url", "url", "path"))), None)
    return picture["url"] if isinstance(picture, Mapping) and "url" in picture else picture
