"""How a model was asked in one of the user's own tasks, so that every door can ask it so."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from pydantic import Field

from ofax.common.config import Config
from ofax.errors import OfaxError
from ofax.records import Example, Inputs
from ofax.tasks.spelling import question_key, variant_key

MOST_QUESTIONS = 20
FIXED_FROM = 3
"""Pictures. A rarer question may be about one person, and must not be saved with a model."""
_FIXED_SHARE = 0.9
"""Of a task's rows, for the task to have fixed questions."""


class Usual(Config):
    """What every training row came with, among those of one question or of a whole task."""

    question: str = ""
    choices: tuple[str, ...] = ()
    """If they were always the same ones."""
    has_choices: bool = False
    has_context: bool = False
    has_boxes: bool = False
    instruction: str = ""

    def applied_to(self, example: Example) -> Example:
        taught = {variant_key(choice): choice for choice in self.choices}
        respelt = tuple(taught.get(variant_key(choice), choice) for choice in example.choices)
        return dataclasses.replace(
            example,
            question=self.question or example.question,
            choices=respelt or self.choices,
            instruction=example.instruction or self.instruction,
        )


class Lesson(Config):
    inputs: Inputs = Inputs()
    column: dict[str, list[str]] = Field(default_factory=dict)
    ignore_column: list[str] = Field(default_factory=list)
    """As `shard` was told."""
    questions: tuple[Usual, ...] = ()
    """Empty, unless the task has a few fixed ones."""
    usual: Usual = Usual()
    """Of all its rows."""

    def known(self, question: str) -> Usual | None:
        key = question_key(question)
        return next((each for each in self.questions if question_key(each.question) == key), None)

    def _usual_for(self, question: str) -> Usual | None:
        """None for any but the fixed questions, if it has some."""
        return self.known(question) if self.questions else self.usual

    def takes(self, question: str, choices: Sequence[str]) -> bool:
        """False if the question always had other choices."""
        usual = self.known(question)
        if not (usual and usual.choices and choices):
            return True
        return _key(usual.choices) == _key(choices)

    def completed(self, example: Example) -> Example:
        """In the words that were taught, and with what they always came with."""
        self._require_pictures(len(example.pictures))
        usual = self._usual_for(example.question)
        return usual.applied_to(example) if usual else example

    def _require_pictures(self, count: int) -> None:
        """Asking without the one picture takes a flag, and is a fair test of a model."""
        fewest = self.inputs.fewest_pictures
        if count < fewest and fewest > 1:
            columns = self.column.get("image", ())
            names = f" ({', '.join(columns)})" if len(columns) > 1 else ""
            raise OfaxError(
                f"This model needs {fewest} pictures{names}, and got {count}. Give them all, in "
                "the order of its training."
            )

    def unfamiliar(self, example: Example) -> str | None:
        """How a completed row differs from all that were taught, if it does."""
        usual = self._usual_for(example.question)
        if usual is None:
            listed = " ".join(f'"{each.question}"' for each in self.questions)
            return f"The model was not trained on this question. It knows only: {listed}"
        if not self.inputs.allow(len(example.pictures)):
            return f"The model was never trained on a row with {len(example.pictures)} picture(s)."
        if usual.has_choices and not example.choices:
            return "The model was always given choices for this, and now has none."
        if not self.takes(example.question, example.choices):
            return f"The model was trained on other choices: {'; '.join(usual.choices)}."
        if usual.has_boxes and not example.boxes:
            return "The model was always given boxes for this, and now has none."
        if usual.has_context and not example.context:
            return "The model was always given a context for this, and now has none."
        if example.context and not self.inputs.context:
            return "The model was never trained with a context."
        return None

    def takes_instruction(self, question: str, instruction: str) -> bool:
        """False if the question always had another."""
        usual = self._usual_for(question) or self.usual
        return usual.instruction in ("", instruction)

    def without_instructions(self) -> "Lesson":
        questions = tuple(each.replace(instruction="") for each in self.questions)
        return self.replace(questions=questions, usual=self.usual.replace(instruction=""))


def _key(choices: Sequence[str]) -> frozenset[str]:
    return frozenset(map(variant_key, choices))


class _Tally:
    """Keeps only what may yet turn out to be usual, so that it does not grow with the rows."""

    def __init__(self) -> None:
        self.rows = 0
        self.pictures: set[str] = set()
        self.spellings: Counter[str] = Counter()
        self._orders: Counter[tuple[str, ...]] = Counter()
        self._choices: set[frozenset[str]] = set()
        self._instructions: set[str] = set()
        self._has_choices = True
        self._has_context = True
        self._has_boxes = True

    def add(self, example: Example) -> None:
        self.rows += 1
        if len(self.pictures) < FIXED_FROM:
            self.pictures.add(example.file or example.id)
        if len(self._choices) < 2:
            self._choices.add(_key(example.choices))
            self._orders[example.choices] += 1
        if len(self._instructions) < 2:
            self._instructions.add(example.instruction)
        self._has_choices &= bool(example.choices)
        self._has_context &= bool(example.context)
        self._has_boxes &= bool(example.boxes)

    @property
    def is_common(self) -> bool:
        return len(self.pictures) >= FIXED_FROM

    def usual(self) -> Usual:
        same_choices = self.is_common and len(self._choices) == 1
        same_instruction = self.is_common and len(self._instructions) == 1
        return Usual(
            question=max(self.spellings, key=self.spellings.__getitem__, default=""),
            choices=self._orders.most_common(1)[0][0] if same_choices else (),
            has_choices=self._has_choices,
            has_context=self._has_context,
            has_boxes=self._has_boxes,
            instruction=next(iter(self._instructions)) if same_instruction else "",
        )


def learnt_from(examples: Iterable[Example], lesson: Lesson) -> Lesson:
    """`lesson` with what a task's training rows show. It keeps any questions that it has."""
    whole = _Tally()
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    for example in examples:
        whole.add(example)
        tally = tallies[question_key(example.question)]
        tally.add(example)
        tally.spellings[example.question] += 1
    fixed = {question_key(each.question): each for each in lesson.questions}
    fixed |= {key: tally.usual() for key, tally in tallies.items() if tally.is_common}
    covered = sum(tallies[key].rows for key in fixed)
    is_fixed = len(fixed) <= MOST_QUESTIONS and covered >= _FIXED_SHARE * whole.rows
    questions = tuple(fixed[key] for key in sorted(fixed)) if is_fixed else ()
    return lesson.replace(questions=questions, usual=whole.usual())
