"""The reason, and then the answer: "he is riding a wave, so the answer is surfing"."""

import re

from ofax.records import Target
from ofax.replies.base import Piece, Reading, ReplyFormat


class ReasonFirst(ReplyFormat):
    name = "reason-first"
    link = "the answer is"
    answer_leads = False

    def instruction(self, kind_of_answer: str) -> str:
        return f'Reply with a reason, then "so {self.link}" and {kind_of_answer}.'

    def opening(self, first_part: str) -> str:
        return f"{first_part}, so {self.link}" if first_part else self.link

    def pieces(self, target: Target) -> list[Piece]:
        link = self.opening(target.explanation).removeprefix(target.explanation)
        conclusion = Piece(f"{link} {target.answer}", is_reason=False)
        return [Piece(target.explanation, is_reason=True), conclusion]

    def read(self, text: str) -> Reading:
        """Splits at the last link. Without one, it has no answer yet."""
        links = list(re.finditer(rf"(?i)(?:,?\s*\bso\s+)?\b{self.link}\b", text))
        if not links:
            return Reading("", text.strip())
        return Reading(text[links[-1].end() :].strip(), text[: links[-1].start()].strip())
