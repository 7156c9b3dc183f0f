"""A user's row as the prompt that a model was taught. Every door asks through this."""

import dataclasses
import difflib
from collections.abc import Collection, Sequence

from ofax.common.console import log
from ofax.common.csv_files import field_key
from ofax.errors import OfaxError, naming
from ofax.models.lessons import Lesson
from ofax.models.traits import Traits
from ofax.predict.taught_columns import TaughtColumns
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import EARLIER_TURNS, TO_ASK, Renames
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import Defaults, TableQuestion, prompt_of
from ofax.readers.tables.chats import Turn
from ofax.records import Example, Prompt
from ofax.tasks import NAME, TASKS, get_task

_NAMES_OF_A_QUESTION = ("prompt", "query", "hypothesis", "q")


class Prompter:
    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.tasks = list(dict.fromkeys([*traits.trained_tasks, *TASKS]))
        """Those that the model was trained on, and then the other built-in ones."""
        self.only_task = self.tasks[0] if len(traits.trained_tasks) == 1 else None

    def reader(
        self,
        column: Renames | None = None,
        ignored: Collection[str] = (),
        task: str | None = None,
        *,
        strict: bool = False,
        optional_pictures: bool | None = None,
    ) -> RowReader:
        """It reads the columns that the model was trained on, unless the caller names others."""
        if optional_pictures is None:
            optional_pictures = self.traits.inputs.optional_pictures
        reader = TaughtColumns(
            TO_ASK, column, ignored=ignored, strict=strict, optional_pictures=optional_pictures
        )
        reader.remember(self.traits, task)
        return reader

    def questions(self, task: str | None = None) -> list[tuple[str, str]]:
        """The model's fixed questions, each after its task."""
        lessons = self.traits.lessons.items()
        wanted = ((name, lesson) for name, lesson in lessons if task in (None, name))
        return [(name, each.question) for name, lesson in wanted for each in lesson.questions]

    def each_question(self, row: TableRow, task: str | None) -> list[TableRow]:
        """A row that asks nothing stands for one with each of the model's questions that its
        choices fit.
        """
        own = self._own_task(row, task)
        questions = self.questions(own if own in self.tasks else task)
        if "question" in row.headers or not questions:
            return [row]
        _refuse_unread_question(row)
        lessons = self.traits.lessons
        fitting = [
            (name, text) for name, text in questions if lessons[name].takes(text, row.choices())
        ]
        questions = fitting or questions
        if self.only_task:
            return [row.adding("question", text) for _, text in questions]
        return [row.adding("question", text).adding("task", name) for name, text in questions]

    def prompt(self, row: TableRow, pictures: Sequence[bytes], defaults: Defaults) -> Prompt:
        row, *others = self.each_question(row, defaults.task)
        if others:
            listed = " ".join(f'"{each.question()}"' for each in (row, *others))
            raise OfaxError(f"{row.origin}: say what to ask. This model knows: {listed}")
        asked = dataclasses.replace(row.asked(""), pictures=tuple(pictures))
        own = self._own_task(row, defaults.task)
        with naming(row.origin):
            task = self._task_of(asked, own, defaults.task)
            self.check_task(task)
            asked = dataclasses.replace(asked, task=task)
            if lesson := self.traits.lessons.get(task):
                lesson = lesson if defaults.instruction is None else lesson.without_instructions()
                asked = lesson.completed(_without_chatter(asked, row, lesson))
            return prompt_of(asked, row.one("given_answer"), defaults)

    def stored_prompt(self, example: Example) -> Prompt:
        """Of a row from shards."""
        if lesson := self.traits.lessons.get(example.task):
            with naming(example.place):
                example = lesson.completed(example)
        return get_task(example.task).prompt(example)

    def unfamiliar(self, prompt: Prompt) -> str | None:
        traits = self.traits
        task = prompt.example.task
        if not traits.trained_tasks:
            return None
        if traits.lessons and task not in traits.trained_tasks:
            return f"The model was not trained on the task {task}."
        if self._has_new_instruction(prompt):
            return "The model was never trained with this instruction. Leave it out."
        return traits.lesson_of(task).unfamiliar(prompt.example)

    def _has_new_instruction(self, prompt: Prompt) -> bool:
        lesson = self.traits.lessons.get(prompt.example.task)
        own = prompt.own_instruction
        if lesson is None:
            return False
        if own is not None and lesson.inputs.instruction:
            return not lesson.takes_instruction(prompt.example.question, own)
        is_its_own = own is None or self.traits.is_its_own(own, prompt.example.task)
        return self.traits.is_reinstructed or not is_its_own

    def check_task(self, task: str) -> None:
        if self.traits.trained_tasks and task not in self.tasks:  # It is likely a slip.
            raise OfaxError(f"There is no task {task!r}. This model takes {', '.join(self.tasks)}.")

    def _own_task(self, row: TableRow, stated: str | None) -> str:
        """One that is misspelt must not give way to the stated task."""
        own = row.one("task").lower()
        if stated and own and own not in self.tasks:
            nearest = difflib.get_close_matches(own, self.traits.trained_tasks, n=1)
            if nearest not in ([], [stated]):
                raise OfaxError(
                    f"{row.origin}: there is no task {own!r}. If that means {nearest[0]}, correct "
                    f"it. To ask every row as {stated}, give --ignore-column {row.header('task')}."
                )
        return own

    def _task_of(self, asked: Example, own: str, stated: str | None) -> str:
        """A row's own task wins where it is one of the model's. Tables have other columns of that
        name, so any other gives way to a stated task, or to the model's only one.
        """
        if own in self.tasks or (NAME.fullmatch(own) and not self.traits.trained_tasks):
            return own
        return stated or self.only_task or own or self._task_that_fits(asked)

    def _task_that_fits(self, asked: Example) -> str:
        trained = self.traits.trained_tasks
        if not trained:
            return "aokvqa" if asked.choices else "vqax"
        knowing = [task for task, each in self.traits.lessons.items() if each.known(asked.question)]
        possible = [task for task in trained if get_task(task).fits(asked)]
        fitting = knowing or [task for task in possible if self._is_open(task, asked)] or possible
        if len(fitting) != 1:
            tasks = ", ".join(fitting or trained)
            raise OfaxError(
                f"This model has several tasks. Say with --task which is meant: {tasks}."
            )
        return fitting[0]

    def _is_open(self, task: str, asked: Example) -> bool:
        """Whether the task takes any question about so many pictures."""
        if (lesson := self.traits.lessons.get(task)) is None:
            return True
        return lesson.inputs.allow(len(asked.pictures)) and not lesson.questions

    def as_trained(self, questions: list[TableQuestion], reader: RowReader) -> list[TableQuestion]:
        """For a tuned model that has no lessons to go by. It hides a column `context` from one
        that read none. One that did knows only that some rows had it, so no row can be marked.
        """
        if self.traits.lessons or not self.traits.trained_tasks:
            return questions
        if self.traits.inputs.context and "context" not in reader.used:
            log.warning(
                "This model was trained with a context, and these rows have none. If a column "
                "holds it, give --column context=NAME."
            )
        is_chat = any(isinstance(q.row.raw, Turn) and q.row.raw.follows for q in questions)
        if self.traits.inputs.context or is_chat or "context" in reader.renames:
            return questions
        reader.unused += reader.used.pop("context", [])
        return [dataclasses.replace(q, row=q.row.without("context")) for q in questions]


def _refuse_unread_question(row: TableRow) -> None:
    for name, cell in row.other_cells(TO_ASK).items():
        is_one = field_key(name) in _NAMES_OF_A_QUESTION or str(cell).rstrip().endswith("?")
        if is_one and name not in row.ignored:
            raise OfaxError(
                f"{row.origin}: {name} looks like the question. To ask it, call it `question`. "
                "To ask the model's own, take it out."
            )


def _without_chatter(asked: Example, row: TableRow, lesson: Lesson) -> Example:
    """A fixed question stands alone, so what was said before it must not change its answer."""
    is_chat = row.headers.get("context") == [EARLIER_TURNS]
    if is_chat and not lesson.inputs.context and lesson.known(asked.question):
        return dataclasses.replace(asked, context="")
    return asked
