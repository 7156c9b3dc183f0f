"""What a reply format decides: how a reply is asked for, how it is written, and how it is read."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from ofax.records import Target


class Piece(NamedTuple):
    text: str
    is_reason: bool
    """A backbone spells boxes in it, and shortens it if the reply is too long."""


class Reading(NamedTuple):
    answer: str
    reason: str


class ReplyFormat(ABC):
    """A reply has two parts, the answer and the reason, with a link between them."""

    name: str
    link: str
    answer_leads: bool
    """Then the answer can be forced, and otherwise the reason can."""

    @abstractmethod
    def instruction(self, kind_of_answer: str) -> str:
        """What tells a chat model to reply in this form."""

    @abstractmethod
    def opening(self, first_part: str) -> str:
        """A reply as far as its link."""

    @abstractmethod
    def pieces(self, target: Target) -> list[Piece]: ...

    @abstractmethod
    def read(self, text: str) -> Reading:
        """The reverse of `write`."""

    def write(self, target: Target) -> str:
        return "".join(piece.text for piece in self.pieces(target))

    def around_boxes(self, target: Target) -> tuple[str, str]:
        """The reply as far as the end of its reason, and the rest."""
        pieces = self.pieces(target)
        cut = next(place for place, piece in enumerate(pieces, 1) if piece.is_reason)
        return "".join(p.text for p in pieces[:cut]), "".join(p.text for p in pieces[cut:])

    def is_opening(self, text: str) -> bool:
        return text.lower().rstrip().endswith(self.link)
