"""What raters are asked, and what one rating holds."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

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
    boxes: dict[str, list[int]] = field(default_factory=dict)
    """In thousandths of the picture's sides."""

    def shown(self, side: str) -> str:
        return blinded(self.explanations[side])


def blinded(explanation: str) -> str:
    """Letter case, full stops and the spacing of marks would give away which side wrote it."""
    text = re.sub(
        r"\b(mrs?|ms|dr|st|vs|[a-z]\.[a-z])\.", r"\1", " ".join(explanation.lower().split())
    )
    return re.sub(r"( ?[.,;!])+(?: |$)", ", ", text).strip(", ")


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
    participant: str | None = None
    """The rater's id at the service that recruited them."""
    seconds: float | None = None
    """From opening the item to sending its rating."""
    other_explanation: str = ""
    """The reference side's."""


@dataclass(frozen=True)
class Ratings:
    """All that a study has gathered, from whichever file."""

    study: str
    names: Mapping[str, str]
    """Of each side."""
    rows: list[Rating]
    excluded: frozenset[str] = frozenset()
    """The ids and codes of the raters whom the study has stored as excluded."""


DATASET = "the dataset"
UNNAMED = {"model": "model", "reference": "reference"}
