"""What a model's chat template puts around a question and its reply."""

import re
from dataclasses import dataclass
from typing import Any, Self

from ofax.errors import OfaxError

_REPLY = "ofaxreply"
_OPEN_THOUGHT = re.compile(r"<think>\s*$")


@dataclass(frozen=True)
class Template:
    """A model is taught to reply just where it is later asked to: after the open turn."""

    processor: Any
    closing: str
    """Ends a thinking block that the template opens whatever it is told. Usually empty."""
    lead: str
    """White space that belongs to the reply's first token."""
    tail: str
    """What follows a reply, starting with its end token."""

    @classmethod
    def of(cls, processor: Any) -> Self:
        asked, whole = _render(processor, "?"), _render(processor, "?", _REPLY)
        before, found, tail = whole.partition(_REPLY)
        if not found:
            raise OfaxError("This model's chat template leaves out replies. Use another model.")
        between = before[len(asked) :] if before.startswith(asked) else None
        if _OPEN_THOUGHT.search(asked):
            closes = between and "</think>" in between
            return cls(processor, between if between and closes else "\n</think>\n\n", "", tail)
        if between is None or between.strip():  # It writes a finished turn in another way.
            between = "" if asked[-1].isspace() else " "
        return cls(processor, "", between, tail)

    def open_turn(self, question: str, pictures: int = 1) -> str:
        return _render(self.processor, question, pictures=pictures) + self.closing


def _render(processor: Any, question: str, reply: str | None = None, pictures: int = 1) -> str:
    content = [*[{"type": "image"}] * pictures, {"type": "text", "text": question}]
    chat = [{"role": "user", "content": content}]
    if reply is not None:
        chat.append({"role": "assistant", "content": [{"type": "text", "text": reply}]})
    return processor.apply_chat_template(
        chat, add_generation_prompt=reply is None, **template_options(processor)
    )


def template_options(processor: Any) -> dict[str, bool]:
    return {"enable_thinking": False} if "enable_thinking" in str(processor.chat_template) else {}
