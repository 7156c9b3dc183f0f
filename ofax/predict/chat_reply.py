"""What a chat server replied, in whichever way it strays from OpenAI's form."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ofax.replies.forgiving import find_answer, is_tagged, without_thoughts


@dataclass(frozen=True)
class Reply:
    text: str
    """Empty if the model refused."""
    cut: bool
    thought: bool
    """Whether some of its tokens went on thinking."""
    tokens: list[tuple[bytes, float]]
    """With their log-probabilities, if the server gave one for each."""
    body: Mapping[str, Any]

    @classmethod
    def of(cls, body: Any) -> Self:
        choice = (body["choices"] or [{}])[0]
        message = choice.get("message") or {}
        content = message.get("content") or ""
        text = content if isinstance(content, str) else "".join(p.get("text", "") for p in content)
        text = text.encode(errors="replace").decode().strip()
        listed = (choice.get("logprobs") or {}).get("content") or []
        tokens = [(_bytes_of(token), token["logprob"]) for token in listed]
        is_whole = all(isinstance(value, int | float) and value <= 0 for _, value in tokens)
        details = (body.get("usage") or {}).get("completion_tokens_details") or {}
        signs = (message.get("reasoning_content"), message.get("reasoning"))
        thought = any(signs) or details.get("reasoning_tokens") or is_tagged(text) or not text
        cut = choice.get("finish_reason") == "length"
        return cls(text, cut, bool(thought), tokens if is_whole else [], body)

    @property
    def spoken(self) -> str:
        return without_thoughts(self.text).strip()

    def confidence(self) -> float | None:
        """The probability of the answer's own tokens. The protocol does not show a text's end.

        The tokens may begin with thoughts that the server took out of the text.
        """
        start, end = (len(self.text[:place].encode()) for place in find_answer(self.text))
        if (before := self._bytes_before_the_text()) is None:
            return None
        place = -before
        log_probs = []
        for piece, log_prob in self.tokens:
            if place < end and place + len(piece) > start:
                log_probs.append(log_prob)
            place += len(piece)
        return math.exp(math.fsum(log_probs)) if log_probs else None

    def _bytes_before_the_text(self) -> int | None:
        """At the last token with which it starts. None if the tokens do not spell it."""
        spelt, text = b"".join(piece for piece, _ in self.tokens), self.text.encode()
        place = len(spelt)
        for piece, _ in reversed(self.tokens):
            start = place - len(piece.lstrip())
            if spelt.startswith(text, start):
                return start
            place -= len(piece)
        return None


def _bytes_of(token: Mapping[str, Any]) -> bytes:
    """A token may hold half of a character, which its text cannot show."""
    return bytes(token.get("bytes") or str(token["token"]).encode(errors="replace"))
