"""What raters are asked, and what one rating holds."""

from dataclasses import dataclass

VERDICTS = {"yes": 1.0, "weak_yes": 2 / 3, "weak_no": 1 / 3, "no": 0.0}
"""The answers to "Does the explanation justify the answer?", and their worth."""

SHORTCOMINGS = {
    "incorrect_description": "Incorrect description of the image",
    "insufficient_justification": "Insufficient justification",
    "confusing_sentence": "Confusing sentence",
}
SIDES = ("model", "reference")
"""The reference is the dataset's explanation, or a second model's."""


@dataclass(frozen=True)
class Item:
    task: str
    id: str
    question: str
    options: list[str]
    right: int
    """The place of the right answer among the options."""
    explanations: dict[str, str]
    """By side."""
    references: list[str]
    """The dataset's, for the automatic metrics."""
    image: str

    def shown(self, side: str) -> str:
        """Letter case and a final full stop would give away which side wrote it."""
        return " ".join(self.explanations[side].lower().split()).rstrip(". ")


@dataclass(frozen=True)
class Judgement:
    verdict: str | None
    shortcomings: tuple[str, ...]


@dataclass(frozen=True)
class Rating:
    task: str
    example: str
    rater: str
    answered_right: bool
    judgements: dict[str, Judgement]
    """By side."""
    preference: str | None
    """A side, "neither", or None if it was left blank."""
    explanation: str
    """The model's."""
    references: tuple[str, ...]
