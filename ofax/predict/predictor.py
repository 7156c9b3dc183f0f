"""Rows in, answers and explanations out."""

import dataclasses
import functools
import os
import traceback
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from PIL import Image

from ofax.common.console import log, progress, showing_progress
from ofax.common.doors import python_door
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError, check_counts, naming
from ofax.keywords import DecodingKeywords
from ofax.models.answering import outputs_per_row, uncalibrated
from ofax.models.options import GREEDY, REMOTE, Decoding, Loading
from ofax.models.traits import Traits
from ofax.predict.answerer import Answerer
from ofax.predict.local import LocalModel
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_ASK, Renames
from ofax.readers.fields.pictures import PictureCell, pictures_in
from ofax.readers.questions import Defaults, TableQuestion, prompt_of, read_questions
from ofax.readers.rows import Fields
from ofax.readers.tables import as_sources
from ofax.readers.tables.chats import Turn
from ofax.records import Example, Prediction, Prompt
from ofax.tasks import NAME, TASKS, get_task

Picture = str | os.PathLike[str] | bytes | Image.Image


@dataclasses.dataclass(frozen=True)
class Question:
    """What a person asked, with every part checked."""

    prompt: Prompt
    decoding: Decoding = GREEDY

    @property
    def width(self) -> int:
        return outputs_per_row(self.prompt, self.decoding)


class Predictor:
    """Threads may share it."""

    def __init__(self, answerer: Answerer, decoding: Decoding = GREEDY) -> None:
        self.answerer = answerer
        self.local = answerer if isinstance(answerer, LocalModel) else None
        self.told_to_rank = decoding.rank_answers
        self.decoding = decoding
        if (
            self.local
            and self.traits.rank_answers
            and "rank_answers" not in decoding.model_fields_set
        ):
            self.decoding = decoding.replace(rank_answers=True)
        self._warn_once = functools.cache(log.warning)

    @classmethod
    def load(cls, model: str | Loading, *, with_digest: bool = False) -> "Predictor":
        settings = Loading(model=model) if isinstance(model, str) else model
        answerer: Answerer
        if settings.model.startswith(REMOTE):
            from ofax.predict.remote import RemoteModel  # A registered model lacks its libraries.

            answerer = RemoteModel(settings)
        else:
            answerer = LocalModel.load(settings, with_digest=with_digest)
        answerer.batch_size = settings.batch_size or answerer.batch_size
        return cls(answerer, settings.part(Decoding))

    @property
    def traits(self) -> Traits:
        return self.answerer.traits

    @python_door()
    @shows_keywords(Decoding)
    def ask(
        self,
        image: Picture | Sequence[Picture] | None,
        text: str | None = None,
        *,
        question: str | None = None,
        context: str | None = None,
        task: str | None = None,
        choices: Sequence[str] = (),
        boxes: Mapping[str, Sequence[float]] | None = None,
        answer: str | None = None,
        instruction: str | None = None,
        **decoding: Unpack[DecodingKeywords],
    ) -> Prediction:
        """Answers one question, or explains the given `answer`.

        `image` is one picture, a list of them, or None. `text` and `question` are two names for the
        question. `boxes` gives, in pixels, each object that the texts name.
        """
        if answer is not None and not str(answer).strip():
            raise OfaxError("The answer to explain is empty. Give one, or leave it out.")
        if (text is None) == (question is None):
            raise OfaxError("Give the question once, as `text` or as `question`.")
        cells = {
            "image": image,
            "question": question if text is None else text,
            "context": context,
            "choices": choices,
            "boxes": boxes,
            "given_answer": answer,
        }
        row = RowReader(TO_ASK).row(Fields(cells, "The question"))
        pictures = list(map(_read_picture, pictures_in(row)))
        if not pictures and not (image is None or image in ([], ())):
            raise OfaxError("The image is empty. Give a picture, or None to ask without one.")
        prompt = prompt_of(row, task or self.tasks[0], pictures, Defaults(instruction=instruction))
        return self.answer(Question(prompt, self.decoding.overridden(decoding)))

    @python_door()
    @shows_keywords(Decoding)
    def ask_many(
        self,
        rows: Iterable[Any],
        *,
        task: str | None = None,
        images: Any = None,
        column: Renames | None = None,
        ignore_column: Collection[str] = (),
        optional_pictures: bool | None = None,
        instruction: str | None = None,
        batch_size: int | None = None,
        **decoding: Unpack[DecodingKeywords],
    ) -> list[Prediction]:
        """Answers dictionaries, or the rows of a DataFrame or a dataset, in batches and in order.

        Rows, `images`, `column` and `ignore_column` are as for `ofax.shard`. A row may also have
        its own `task` and `given_answer`. Every row is checked before the first is answered.
        """
        check_counts(batch_size=batch_size)
        how = self.decoding.overridden(decoding)
        defaults = Defaults(instruction=instruction)
        assets = Assets(as_sources(images) or [Path()])
        optional = self.takes_no_picture if optional_pictures is None else optional_pictures
        reader = RowReader(
            TO_ASK, column, ignored=ignore_column, strict=False, optional_pictures=optional
        )
        said: list[Prediction] = []
        with showing_progress():
            questions = list(read_questions(as_sources(rows), assets, reader))
            if images and questions and "image" not in reader.used:
                raise OfaxError(
                    "--images is given, and the rows have no column image. Say which holds the "
                    "pictures, with --column image=NAME."
                )
            questions = self.as_trained(questions, reader)

            def prompt(question: TableQuestion) -> Prompt:
                return self.checked_prompt(question, task, defaults, how, self.tasks[0])

            for question in questions:
                prompt(question)
            step = 4 * (batch_size or self.answerer.batch_size)
            with progress("answering", len(questions), unit=" rows") as bar:
                for start in range(0, len(questions), step):
                    prompts = list(map(prompt, questions[start : start + step]))
                    said += self.complete(prompts, batch_size, decoding=how)
                    bar.update(len(prompts))
            self.warn_of_cuts(said)
        return said

    def as_trained(self, questions: list[TableQuestion], reader: RowReader) -> list[TableQuestion]:
        """Warns where a table seems to lack what the model was trained to read. A model that was
        tuned without a context is not shown a column of that name, unless --column says so.
        """
        most = max((len(question.image_names) for question in questions), default=None)
        trained = self.traits.inputs
        if self.traits.trained_tasks and most is not None and most < trained.most_pictures:
            log.warning(
                f"This model was trained on rows with {trained.most_pictures} picture(s), and "
                f"these have at most {most}. If other columns hold them, give --column image=NAME "
                "for each."
            )
        if trained.context and "context" not in reader.used:
            log.warning(
                "This model was trained with a context, and these rows have none. If a column "
                "holds it, give --column context=NAME."
            )
        is_chat = any(isinstance(q.row.raw, Turn) and q.row.raw.follows for q in questions)
        if (
            trained.context
            or is_chat
            or "context" in reader.renames
            or not self.traits.trained_tasks
        ):
            return questions
        reader.unused += reader.used.pop("context", [])
        return [dataclasses.replace(q, row=q.row.without("context")) for q in questions]

    @property
    def takes_no_picture(self) -> bool:
        """Whether it was trained on any rows without one."""
        return self.traits.inputs.fewest_pictures == 0

    def checked_prompt(
        self,
        question: TableQuestion,
        task: str | None,
        defaults: Defaults,
        decoding: Decoding,
        last_resort: str | None = None,
    ) -> Prompt:
        task = self._task_of(question.row.one("task").lower(), task) or last_resort
        if not task:
            raise self.no_task()
        with naming(question.row.origin):
            self.check_task(task)
        prompt = prompt_of(question.row, task, question.pictures(), defaults)
        with naming(question.row.origin):
            self.answerer.check(prompt, decoding)
        return prompt

    def _task_of(self, own: str, stated: str | None) -> str:
        """A row's own task wins where it is one of the model's. Tables have other columns of that
        name, so any other gives way to a stated task, or to the model's only one.
        """
        if own in self.tasks or (NAME.fullmatch(own) and not self.traits.trained_tasks):
            return own
        task = stated or self.only_task
        if own and task and own != task:
            self._warn_once(f"Rows whose task is none of this model's are asked as {task}.")
        return task or own

    @property
    def tasks(self) -> list[str]:
        """Those that the model was trained on, and then the other built-in ones."""
        return list(dict.fromkeys([*self.traits.trained_tasks, *TASKS]))

    @property
    def only_task(self) -> str | None:
        """The task that a question need not name."""
        return self.tasks[0] if len(self.traits.trained_tasks) == 1 else None

    def no_task(self) -> OfaxError:
        others = "" if self.traits.trained_tasks else ", or a name of your own"
        return OfaxError(f"Say what is asked, with --task: one of {', '.join(self.tasks)}{others}.")

    def check_task(self, task: str) -> None:
        if self.traits.trained_tasks and task not in self.tasks:  # It is likely a slip.
            raise OfaxError(f"There is no task {task!r}. This model takes {', '.join(self.tasks)}.")

    def warn_of_cuts(self, said: Sequence[Prediction]) -> None:
        if outputs := sum(prediction.cut for prediction in said):
            log.warning(
                f"{outputs:,} output(s) were cut off at {self.traits.max_new_tokens:,} tokens. "
                "Raise --max-new-tokens."
            )
        if contexts := sum(prediction.context_cut for prediction in said):
            log.warning(
                f"{contexts:,} context(s) were too long for the model, and were shortened at "
                "their end."
            )

    def answer(self, question: Question) -> Prediction:
        (result,) = self.answer_each([question])
        if isinstance(result, Exception):
            raise result
        return result

    def answer_each(
        self, questions: Sequence[Question], batch_size: int | None = None
    ) -> list[Prediction | Exception]:
        """In batches of those that decode alike. A question that fails does so alone."""
        results: dict[int, Prediction | Exception] = {}
        for decoding in dict.fromkeys(question.decoding for question in questions):
            rows = [row for row, question in enumerate(questions) if question.decoding == decoding]
            prompts = [questions[row].prompt for row in rows]
            try:
                for prompt in prompts:
                    self.check_task(prompt.example.task)
                said = self.complete(prompts, batch_size, decoding=decoding)
                self.warn_of_cuts(said)
                results |= zip(rows, said, strict=True)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the batch's memory.
                if len(rows) == 1:
                    results[rows[0]] = error
                else:
                    results |= {row: self.answer_each([questions[row]])[0] for row in rows}
        return [results[row] for row in range(len(questions))]

    def predict(self, examples: Sequence[Example]) -> list[Prediction]:
        return self.complete([get_task(example.task).prompt(example) for example in examples])

    def complete(
        self,
        prompts: Sequence[Prompt],
        batch_size: int | None = None,
        decoding: Decoding | None = None,
    ) -> list[Prediction]:
        decoding = decoding or self.decoding
        if self.local and self.traits.trained_tasks:
            self._warn_of_the_unfamiliar(prompts, decoding)
        said = self.answerer.answer(prompts, decoding, batch_size or self.answerer.batch_size)
        return [_marked_for_review(prediction, decoding.min_confidence) for prediction in said]

    def _warn_of_the_unfamiliar(self, prompts: Sequence[Prompt], decoding: Decoding) -> None:
        most = self.traits.inputs.most_pictures
        if any(len(prompt.example.pictures) > most for prompt in prompts):
            self._warn_once(f"This model was never trained on more than {most} picture(s) a row.")
        if decoding.min_confidence is not None:
            for kind in uncalibrated(self.traits, prompts, decoding):
                self._warn_once(
                    f"This model's confidence in {kind} answers is not calibrated, so 0.9 need not "
                    "mean nine in ten. Find a threshold for it with --target-accuracy."
                )


def _marked_for_review(said: Prediction, min_confidence: float | None) -> Prediction:
    """An answer without a confidence always needs it."""
    if min_confidence is None:
        return said
    is_sure = said.confidence is not None and said.confidence >= min_confidence
    return dataclasses.replace(said, needs_review=not is_sure)


def _read_picture(picture: PictureCell) -> bytes:
    if picture.data is not None:
        return picture.data
    if not os.path.isfile(picture.name):  # noqa: PTH113
        raise OfaxError(f"There is no image {picture.name:.300}. Check the path.")
    return Path(picture.name).read_bytes()
