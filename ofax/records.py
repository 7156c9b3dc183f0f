"""The three things that pass between the parts of ofax: examples, prompts and predictions."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import UnionType
from typing import Any, get_args, get_origin

from ofax.errors import OfaxError

SPLITS = ("train", "val", "test")
MAX_PICTURES = 8
"""In one row."""

MAX_BOXES = 100
"""In one row."""

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""
Size = tuple[float, float]
"""Width and height."""
Evidence = Mapping[str, Sequence[Sequence[float]]]
"""For phrases of an explanation, where they lie in the first picture, as a viewer shows it."""


@dataclass(frozen=True)
class Example:
    """One question, in its dataset's own words. Most are about one picture."""

    id: str
    task: str
    question: str
    pictures: tuple[bytes, ...] = field(default=(), repr=False)
    choices: tuple[str, ...] = ()
    boxes: Mapping[str, Box] = field(default_factory=dict)
    """The objects that the texts mention by name, such as `person0`."""
    canvas: Size | None = None
    """The size that all its boxes refer to. Without it, the image's own."""
    answers: Mapping[str, float] = field(default_factory=dict)
    """Each accepted answer, with the credit that it earns, from 0 to 1."""
    explanations: tuple[str, ...] = ()
    votes: Mapping[str, int] = field(default_factory=dict)
    """How many people gave each answer, where the dataset says."""
    model_explanation: str = ""
    """A model's, for a row without explanations. It is taught, and never scored."""
    labelled_by: str = ""
    """The model that wrote it."""
    file: str = field(default="", compare=False)
    """The picture's name in the user's data. Like `columns`, it is no part of a fingerprint."""
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The cells of a user's row that ofax has no use for."""
    typed: bool = field(default=False, compare=False)
    """Its texts are a person's, and not spelt as its task's dataset spells them."""
    context: str = ""
    """Text that the model reads before the question."""
    instruction: str = ""
    """How to answer this row, in place of the model's or the task's way."""
    picture_in_train: bool = field(default=False, compare=False)
    """It is held out, and yet the train split shows its picture, or a copy."""
    added: bool = field(default=False, compare=False)
    """It came through `shard --add`, so the task's first table may lack it."""
    evidence: Evidence | None = None
    """Empty if there is nothing to point at, and None if that is unknown. No prompt has it."""
    model_evidence: Evidence | None = None
    """A model's boxes, for a row whose own are unknown. They too are never scored."""
    other_boxes: Mapping[str, Box] = field(default_factory=dict, compare=False)
    """The named objects that its texts do not mention. A model's reason may."""

    @property
    def image(self) -> bytes:
        """The first picture's file, which boxes refer to. Empty if the row has none."""
        return self.pictures[0] if self.pictures else b""

    @property
    def best_answer(self) -> str:
        return best_of(self.answers)

    @property
    def place(self) -> str:
        """To name it in an error. A typed question has no id."""
        return f"The {self.task} row {self.id}" if self.id else ""


@dataclass(frozen=True)
class Inputs:
    """What some rows hold beside their question. The default is one picture, and no context."""

    fewest_pictures: int = 1
    most_pictures: int = 1
    context: bool = False
    instruction: bool = False

    @property
    def optional_pictures(self) -> bool:
        return self.fewest_pictures == 0

    def allow(self, pictures: int) -> bool:
        return self.fewest_pictures <= pictures <= self.most_pictures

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
    answer_weight: float = 1
    """What each token of the answer counts in the gradient, where any other counts 1."""
    has_reason: bool = True
    """If not, the explanation only holds a reason's place, and is not learnt."""
    points: bool = False
    """Whether boxes follow the reason, for a model that gives them."""
    evidence: Evidence | None = None
    """Those boxes. Where they are unknown, nothing is learnt in their place."""
    words_weight: float = 1
    """A factor on the weight of every token but those of the boxes."""

    def weighted(self, answer_weight: float, *, explains: bool) -> "Target":
        """If the model `explains`, a row without a reason must not teach it to give none."""
        if explains and not self.explanation:
            return Target(self.answer, "...", answer_weight, has_reason=False)
        return replace(self, answer_weight=answer_weight)


@dataclass(frozen=True)
class Prompt:
    """An example as its task puts it to any model.

    A backbone spells `text` and its boxes in its own way, and then lets `frame` add the task's
    fixed words.
    """

    example: Example
    text: str
    frame: Callable[[str], str]
    kind_of_answer: str
    """For the instruction to a chat model, such as "yes, no or maybe"."""
    target: Target | None = None
    given_answer: str | None = None
    """An answer for the model to explain, in place of its own."""
    probabilities: Mapping[str, float] | None = None
    """Of its possible answers, if they have been ranked beforehand."""
    own_instruction: str | None = None
    """The user's, which wins over the model's and the task's."""
    verbatim: bool = False
    """Whether letter case and punctuation matter, so that a backbone must not tidy them away."""
    given_reason: str | None = None
    """For a model that gives its reason first: one to draw its answer from, in place of its own."""


@dataclass(frozen=True)
class Prediction:
    """What a model said. JSON, tables, predictions.jsonl and MLflow's schema follow its fields."""

    id: str
    answer: str = ""
    explanation: str = ""
    """Without the leading "because", and without box coordinates."""
    text: str = ""
    """The whole reply, without its boxes."""
    confidence: float | None = None
    """How likely the model finds its answer, from 0 to 1."""
    choice: str | None = None
    """The text of the choice, where the answer only names it, as VCR's `answer1` does."""
    probabilities: Mapping[str, float] | None = None
    """Of every possible answer, if they were ranked."""
    cut: bool = False
    """The model had not finished when it reached the limit on new tokens."""
    context_cut: bool = False
    """The prompt was too long, so the model read only the start of its context."""
    needs_review: bool | None = None
    """It is unfamiliar, or under `min_confidence`. None for a familiar row without that limit."""
    unfamiliar: str | None = None
    """How the row differs from all that the model was trained on."""
    untuned: bool = False
    """The model is not known to have been trained on this task, so it is scored leniently."""
    evidence: Mapping[str, list[list[float]]] | None = None
    """Each phrase's boxes, in the first picture's pixels. None if the model does not point."""
    broken_boxes: int | None = None
    """How many boxes of the reply could not be read, if any."""
    prompt_tokens: int = field(default=0, compare=False, repr=False)
    reply_tokens: int = field(default=0, compare=False, repr=False)
    """What it cost, which is no part of what was said."""
    draw: Callable[[], str] | None = field(default=None, compare=False, repr=False)
    """Gives its picture with its boxes, as HTML."""

    def _repr_html_(self) -> str | None:
        """What a notebook shows."""
        return self.draw() if self.draw else None

    def as_json(self) -> dict[str, Any]:
        """Without the id, and without what does not apply: a None, or a mark that is not set."""
        found = {}
        for each in _FIELDS:
            value = getattr(self, each.name)
            is_unset = value is None or (value is False and each.default is False)
            if not is_unset:
                found[each.name] = value
        return found

    @classmethod
    def from_json(cls, example_id: str, values: Mapping[str, Any]) -> "Prediction":
        """Another program may use a field's name for something else, which is passed over."""
        known = (name for name, kind in SAID.items() if isinstance(values.get(name), kind))
        return cls(example_id, **{name: values[name] for name in known})


def _kind(annotation: Any) -> type:
    first = get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation
    return get_origin(first) or first


_FIELDS = [each for each in fields(Prediction)[1:] if each.compare]
SAID = {each.name: _kind(each.type) for each in _FIELDS}
"""The type of each of a prediction's fields, apart from its id."""
_UNPREFIXED = (
    "confidence",
    "probabilities",
    "context_cut",
    "needs_review",
    "unfamiliar",
    "untuned",
    "broken_boxes",
)
SAID_COLUMNS = {
    name: name if name in _UNPREFIXED else f"predicted_{name}" for name in SAID if name != "text"
}
"""The fields that a table gets, each with its column beside the user's own."""


def best_of(answers: Mapping[str, float]) -> str:
    """The first answer with the most credit. Empty if there is none."""
    return max(answers, key=answers.__getitem__, default="")


def boxes_in(evidence: Evidence | None) -> list[Sequence[float]]:
    return [box for own in (evidence or {}).values() for box in own]


def rescaled(evidence: Evidence, canvas: Size, size: Size) -> dict[str, list[list[float]]]:
    """From a picture of the size `canvas`, to the same one at `size`."""
    scales = [new / old for old, new in zip(canvas, size, strict=True)] * 2
    return {
        phrase: [[x * scale for x, scale in zip(box, scales, strict=True)] for box in own]
        for phrase, own in evidence.items()
    }


def lacking_phrases(evidence: Evidence, explanation: str) -> list[str]:
    words = " ".join(explanation.casefold().split())
    return [phrase for phrase in evidence if phrase.casefold() not in words]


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
