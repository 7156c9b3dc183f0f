"""The three things that pass between the parts of ofax: examples, prompts and predictions."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ofax.errors import OfaxError

SPLITS = ("train", "val", "test")
MAX_PICTURES = 8
"""In one row."""
SO_THE_ANSWER_IS = ", so the answer is"
THE_ANSWER_IS = "the answer is"
"""In a reason-first reply, the first follows a reason, and the second stands in for none."""

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""


@dataclass(frozen=True)
class Example:
    """One question, in its dataset's own words. Most are about one picture."""

    id: str
    task: str
    question: str
    image: bytes = field(default=b"", repr=False)
    """The first picture's file, which boxes refer to. Empty if the row has none."""
    choices: tuple[str, ...] = ()
    boxes: Mapping[str, Box] = field(default_factory=dict)
    """The objects that the texts mention by name, such as `person0`."""
    canvas: tuple[float, float] | None = None
    """The width and height that `boxes` refer to. Without it, the image's own."""
    answers: Mapping[str, float] = field(default_factory=dict)
    """Each accepted answer, with the credit that it earns, from 0 to 1."""
    explanations: tuple[str, ...] = ()
    votes: Mapping[str, int] = field(default_factory=dict)
    """How many people gave each answer, where the dataset says."""
    model_explanation: str = ""
    """What `ofax label` wrote for a row without explanations. It is taught, and never scored."""
    labelled_by: str = ""
    """The model that wrote it."""
    file: str = field(default="", compare=False)
    """The picture's name in the user's data. Like `columns`, it is no part of a fingerprint."""
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The cells of a user's row that ofax has no use for."""
    typed: bool = field(default=False, compare=False)
    """Its texts are a person's, and not spelt as its task's dataset spells them."""
    more_images: tuple[bytes, ...] = field(default=(), repr=False)
    context: str = ""
    """Text that the model reads before the question."""
    instruction: str = ""
    """How to answer this row, in place of the model's or the task's way."""
    picture_in_train: bool = field(default=False, compare=False)
    """It is held out, and yet the train split shows its picture, or a copy."""
    added: bool = field(default=False, compare=False)
    """It came through `shard --add`, so the task's first table may lack it."""

    @property
    def pictures(self) -> tuple[bytes, ...]:
        return (self.image, *self.more_images) if self.image else ()

    @property
    def best_answer(self) -> str:
        return best_of(self.answers)

    @property
    def place(self) -> str:
        """To put before an error. A typed question has no id."""
        return f"The {self.task} row {self.id}: " if self.id else ""

    def with_pictures(self, pictures: Sequence[bytes]) -> "Example":
        first = pictures[0] if pictures else b""
        return replace(self, image=first, more_images=tuple(pictures[1:]))


@dataclass(frozen=True)
class Inputs:
    """What some rows hold beside their question. The default is one picture, and no context."""

    fewest_pictures: int = 1
    most_pictures: int = 1
    context: bool = False
    instruction: bool = False

    @classmethod
    def covering(cls, parts: Sequence["Inputs"]) -> "Inputs":
        return cls(
            min(part.fewest_pictures for part in parts),
            max(part.most_pictures for part in parts),
            any(part.context for part in parts),
            any(part.instruction for part in parts),
        )


@dataclass(frozen=True)
class Target:
    """What a model should say."""

    answer: str
    explanation: str

    @property
    def reason(self) -> str:
        """What follows the answer. `Task.parse` splits the two again."""
        return f" because {self.explanation}" if self.explanation else ""

    @property
    def conclusion(self) -> str:
        """What follows the explanation, where that comes first."""
        return f"{SO_THE_ANSWER_IS if self.explanation else THE_ANSWER_IS} {self.answer}"

    def text(self, *, reason_first: bool) -> str:
        return self.explanation + self.conclusion if reason_first else self.answer + self.reason


@dataclass(frozen=True)
class Prompt:
    """An example as its task puts it to any model.

    A backbone spells `text` and its boxes in its own way, and then lets `frame` add the task's
    fixed words.
    """

    example: Example
    text: str
    frame: Callable[[str], str]
    instruction: str
    """How to answer, for models that were trained to follow instructions."""
    target: Target | None = None
    given_answer: str | None = None
    """An answer for the model to explain, in place of its own."""
    probabilities: Mapping[str, float] | None = None
    """Of its possible answers, if they have been ranked beforehand."""
    own_instruction: str | None = None
    """The user's, which wins over the model's and the task's."""
    verbatim: bool = False
    """Whether letter case and punctuation matter, so that a backbone must not tidy them away."""
    reason_first_instruction: str = ""
    """In place of `instruction`, for a model that gives its reason first."""
    given_reason: str | None = None
    """A reason for such a model to draw its answer from, in place of its own."""

    def instruction_for(self, models_own: str | None, *, reason_first: bool) -> str:
        """The user's, or else the model's, or else the task's."""
        usual = self.reason_first_instruction if reason_first else self.instruction
        return next(text for text in (self.own_instruction, models_own, usual) if text is not None)


@dataclass(frozen=True)
class Prediction:
    """What a model said."""

    id: str
    answer: str
    explanation: str
    """Without the leading "because", and without box coordinates."""
    text: str
    """All that was generated."""
    cut: bool = False
    """The model had not finished when it reached the limit on new tokens."""
    confidence: float | None = None
    """How likely the model finds its answer, from 0 to 1."""
    probabilities: Mapping[str, float] | None = None
    """Of every possible answer, if they were ranked."""
    choice: str | None = None
    """The text of the choice, where the answer only names it, as VCR's `answer1` does."""
    context_cut: bool = False
    """The prompt was too long, so the model read only the start of its context."""
    needs_review: bool | None = None
    """Its confidence is under the `min_confidence` that was asked for. None if none was."""

    def as_json(self) -> dict[str, Any]:
        names = (
            "answer",
            "explanation",
            "text",
            "confidence",
            "probabilities",
            "choice",
            "needs_review",
        )
        found = {name: value for name in names if (value := getattr(self, name)) is not None}
        return found | {name: True for name in ("cut", "context_cut") if getattr(self, name)}


def in_words(answer: str, explanation: str, choice: str | None = None) -> str:
    """A reply as people are shown it."""
    named = f"{answer} ({choice})" if choice else answer
    return named + Target(answer, explanation).reason


def best_of(answers: Mapping[str, float]) -> str:
    """The first answer with the most credit. Empty if there is none."""
    return max(answers, key=answers.__getitem__, default="")


def mentions(names: Iterable[str]) -> re.Pattern[str]:
    """Finds the objects' names in a text, as whole words; group 1 is the name.

    The longest name wins, so "teddy bear0" is never taken for "bear0".
    """
    longest_first = sorted(names, key=len, reverse=True)
    alternatives = "|".join(map(re.escape, longest_first)) or "(?!)"
    return re.compile(rf"(?<!\w)({alternatives})(?!\w)")


def checked_box(name: str, values: Sequence[float], text: str) -> Box:
    """A box that a person gave, for an object that `text` must name."""
    try:
        x1, y1, x2, y2 = map(float, values)
    except (TypeError, ValueError, OverflowError):
        x1 = y1 = x2 = y2 = math.nan
    if not (math.isfinite(x1 + y1 + x2 + y2) and x1 < x2 and y1 < y2 and max(x2, y2) > 1):
        raise OfaxError(
            f"The box of {name} must be X1,Y1,X2,Y2 in pixels, with X1 < X2 and Y1 < Y2, "
            "and not fractions of the picture."
        )
    if not name or not mentions([name]).search(text):
        raise OfaxError(f"Neither the text nor a choice names {name!r}. Name it, or drop its box.")
    return x1, y1, x2, y2
