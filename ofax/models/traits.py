"""What a model knows of itself. It is saved with the weights, and a server tells its clients."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ofax.models.lessons import Lesson
from ofax.records import Inputs, Prompt
from ofax.replies import ANSWER_FIRST, ReplyFormat, get_format
from ofax.tasks import rules_of

MAX_NEW_TOKENS = 200


@dataclass(frozen=True)
class Traits:
    trained_tasks: tuple[str, ...] = ()
    inputs: Inputs = field(default_factory=Inputs)
    """What the rows that it was trained on held."""
    instruction: str | None = None
    """Its own, in place of each task's."""
    is_reinstructed: bool = False
    """It was opened with another instruction than it was trained with."""
    reply_format: ReplyFormat = ANSWER_FIRST
    max_new_tokens: int = MAX_NEW_TOKENS
    temperatures: Mapping[str, float] = field(default_factory=dict)
    """By kind of answer; see `ofax.models.calibration`."""
    lineage: tuple[str, ...] = ()
    """The models that it was trained from, the oldest first."""
    bare_tasks: tuple[str, ...] = ()
    """Those in which it was taught answers without reasons."""
    decoding: Mapping[str, Any] = field(default_factory=dict)
    """The settings that it was validated with, where they are not the defaults."""
    lessons: Mapping[str, Lesson] = field(default_factory=dict)
    """For each of the user's own tasks."""
    looks: int = 1
    """The validations that a lead on its val rows must allow for."""
    cautions: Mapping[str, str] = field(default_factory=dict)
    """For each task in which its validation found it no better than guessing."""
    box_form: str | None = None
    """The form in which it was taught to write boxes,"""
    pointing_tasks: tuple[str, ...] = ()
    """and the tasks in which it does."""
    told_to_point: bool = False
    """ofax has not trained it, and asks it for boxes."""

    def points_in(self, task: str) -> bool:
        return task in self.pointing_tasks or self.told_to_point

    def as_json(self) -> dict[str, Any]:
        """What a client needs, to ask the model through a server."""
        return {
            "trained_tasks": self.trained_tasks,
            "inputs": asdict(self.inputs),
            "instruction": self.instruction,
            "max_new_tokens": self.max_new_tokens,
            "reply_format": self.reply_format.name,
            "looks": self.looks,
            "cautions": dict(self.cautions),
            "decoding": dict(self.decoding),
            "lessons": self.lessons_as_json(),
            "pointing_tasks": self.pointing_tasks,
        }

    def lessons_as_json(self) -> dict[str, Any]:
        return {
            task: lesson.model_dump(mode="json", exclude_defaults=True)
            for task, lesson in self.lessons.items()
        }

    @classmethod
    def from_json(cls, told: Mapping[str, Any]) -> "Traits":
        return cls(
            trained_tasks=tuple(told.get("trained_tasks", ())),
            inputs=Inputs(**told.get("inputs", {})),
            instruction=told.get("instruction"),
            max_new_tokens=told.get("max_new_tokens", MAX_NEW_TOKENS),
            reply_format=get_format(told.get("reply_format", ANSWER_FIRST.name)),
            looks=told.get("looks", 1),
            cautions=told.get("cautions", {}),
            decoding=told.get("decoding", {}),
            lessons=lessons_from(told),
            pointing_tasks=tuple(told.get("pointing_tasks", ())),
        )

    def lesson_of(self, task: str) -> Lesson:
        """Where it keeps none, what is known of all its training rows."""
        return self.lessons.get(task, Lesson(inputs=self.inputs))

    def is_its_own(self, instruction: str, task: str) -> bool:
        """Whether the task's rows get that one anyway, as the model's card shows."""
        if self.instruction is not None:
            return instruction == self.instruction
        return instruction == self.reply_format.instruction(rules_of(task).kind_of_answer)

    def instruction_for(self, prompt: Prompt) -> str:
        """For a chat model: the user's, or else its own, or else its reply format's."""
        if prompt.own_instruction is not None:
            return prompt.own_instruction
        if self.instruction is not None:
            return self.instruction
        return self.reply_format.instruction(prompt.kind_of_answer)


def lessons_from(notes: Mapping[str, Any]) -> dict[str, Lesson]:
    stored = notes.get("lessons", {})
    return {task: Lesson.parse(lesson, "the model's notes") for task, lesson in stored.items()}
