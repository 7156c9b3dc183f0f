"""The paper's form: "surfing because he is riding a wave"."""

import re

from ofax.records import Target
from ofax.replies.base import Piece, Reading, ReplyFormat


class AnswerFirst(ReplyFormat):
    name = "answer-first"
    link = "because"
    answer_leads = True

    def instruction(self, kind_of_answer: str) -> str:
        return f'Reply with {kind_of_answer}, then "{self.link}" and a reason, all in one sentence.'

    def opening(self, first_part: str) -> str:
        return f"{first_part} {self.link}"

    def pieces(self, target: Target) -> list[Piece]:
        reason = f" {self.link} {target.explanation}" if target.explanation else ""
        return [Piece(target.answer, is_reason=False), Piece(reason, is_reason=True)]

    def read(self, text: str) -> Reading:
        """Splits at the first link. Without one, all of it is the answer."""
        answer, *rest = re.split(rf"(?i)\b{self.link}\b", text, maxsplit=1)
        return Reading(answer.strip(), "".join(rest).strip())


class AuthorsSplit(AnswerFirst):
    """As the OFA-X authors' code reads their checkpoints' replies: also inside a word."""

    def read(self, text: str) -> Reading:
        answer, _, reason = text.partition(self.link)
        return Reading(answer.strip(), reason.strip())
