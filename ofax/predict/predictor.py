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
from ofax.pages.pointing import in_a_notebook
from ofax.predict.answerer import Answerer
from ofax.predict.local import LocalModel
from ofax.predict.prompter import Prompter
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_ASK, Renames
from ofax.readers.fields.pictures import PictureCell, pictures_in
from ofax.readers.questions import Defaults, TableQuestion, read_questions
from ofax.readers.rows import Fields
from ofax.readers.tables import as_sources
from ofax.records import Example, Prediction, Prompt
from ofax.replies import in_words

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
        stated = decoding.model_dump(exclude_unset=True)
        self.decoding = Decoding.parse(self.traits.decoding).overridden(stated)
        self.prompter = Prompter(self.traits)
        self._warn_once = functools.cache(log.warning)

    @classmethod
    def load(
        cls, model: str | Loading, *, with_digest: bool = False, for_evidence: bool = False
    ) -> "Predictor":
        """`for_evidence` says that the rows to be answered have it."""
        settings = Loading(model=model) if isinstance(model, str) else model
        must_point = settings.point
        if for_evidence and settings.point is None:
            settings = settings.model_copy(update={"point": True})
        answerer: Answerer
        if settings.model.startswith(REMOTE):
            from ofax.predict.remote import RemoteModel  # A registered model lacks its libraries.

            answerer = RemoteModel(settings)
        else:
            answerer = LocalModel.load(settings, with_digest=with_digest)
        if must_point and not (answerer.traits.told_to_point or answerer.traits.pointing_tasks):
            raise OfaxError(
                "This model cannot be told to point. Train it on rows with evidence, or leave out "
                "--point."
            )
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
        question, which a model that knows only one can do without. `boxes` gives, in pixels, each
        object that the texts name.
        """
        if answer is not None and not str(answer).strip():
            raise OfaxError("The answer to explain is empty. Give one, or leave it out.")
        if (text is None) == (question is None) and (text or not self.prompter.questions(task)):
            raise OfaxError("Give the question once, as `text` or as `question`.")
        cells = {
            "image": image,
            "question": question if text is None else text,
            "context": context,
            "choices": choices,
            "boxes": boxes,
            "given_answer": answer,
            "instruction": instruction,
        }
        given = {name: cell for name, cell in cells.items() if cell is not None}
        row = RowReader(TO_ASK).row(Fields(given, "The question"))
        pictures = list(map(_read_picture, pictures_in(row)))
        if not pictures and not (image is None or image in ([], ())):
            raise OfaxError("The image is empty. Give a picture, or None to ask without one.")
        prompt = self.prompter.prompt(row, pictures, Defaults(task))
        self._pass_on_caution(prompt)
        said = self.answer(Question(prompt, self.decoding.overridden(decoding)))
        return _drawable(said, pictures[0]) if pictures and said.evidence is not None else said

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

        Rows, `images`, `column` and `ignore_column` are as for `ofax.shard`, and the columns
        default to those of training. A row may also have its own `task` and `given_answer`. Every
        row is checked before the first is answered.
        """
        check_counts(batch_size=batch_size)
        how = self.decoding.overridden(decoding)
        defaults = Defaults(task, instruction=instruction)
        assets = Assets(as_sources(images) or [Path()])
        reader = self.prompter.reader(
            column, ignore_column, task, optional_pictures=optional_pictures
        )
        said: list[Prediction] = []
        with showing_progress():
            questions = list(
                read_questions(
                    as_sources(rows),
                    assets,
                    reader,
                    needs_question=not self.prompter.questions(task),
                )
            )
            if images and questions and "image" not in reader.used:
                raise OfaxError(
                    "--images is given, and the rows have no column image. Say which holds the "
                    "pictures, with --column image=NAME."
                )
            questions = self.prompter.as_trained(questions, reader)

            def prompt(question: TableQuestion) -> Prompt:
                return self.checked_prompt(question, defaults, how)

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

    def checked_prompt(
        self, question: TableQuestion, defaults: Defaults, decoding: Decoding
    ) -> Prompt:
        prompt = self.prompter.prompt(question.row, question.pictures(), defaults)
        with naming(question.row.origin):
            self.answerer.check(prompt, decoding)
        self._pass_on_caution(prompt)
        return prompt

    def _pass_on_caution(self, prompt: Prompt) -> None:
        if caution := self.traits.cautions.get(prompt.example.task):
            self._warn_once(caution)

    @property
    def tasks(self) -> list[str]:
        return self.prompter.tasks

    @property
    def only_task(self) -> str | None:
        """Registered models read this, and `takes_no_picture`."""
        return self.prompter.only_task

    @property
    def takes_no_picture(self) -> bool:
        return self.traits.inputs.optional_pictures

    def describe_decoding(self) -> str | None:
        """None for greedy."""
        if "temperature" in self.answerer.refused:
            return "the server's own temperature"
        return self.decoding.describe()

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
                    self.prompter.check_task(prompt.example.task)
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
        return self.complete(list(map(self.prompter.stored_prompt, examples)))

    def complete(
        self,
        prompts: Sequence[Prompt],
        batch_size: int | None = None,
        decoding: Decoding | None = None,
    ) -> list[Prediction]:
        decoding = decoding or self.decoding
        if self.local and self.traits.trained_tasks and decoding.min_confidence is not None:
            self._warn_if_uncalibrated(prompts, decoding)
        said = self.answerer.answer(prompts, decoding, batch_size or self.answerer.batch_size)
        return [
            _marked_for_review(each, self.prompter.unfamiliar(prompt), decoding.min_confidence)
            for prompt, each in zip(prompts, said, strict=True)
        ]

    def _warn_if_uncalibrated(self, prompts: Sequence[Prompt], decoding: Decoding) -> None:
        for kind in uncalibrated(self.traits, prompts, decoding):
            self._warn_once(
                f"This model's confidence in {kind} answers is not calibrated, so 0.9 need not "
                "mean nine in ten. Find a threshold for it with --target-accuracy."
            )


def _drawable(said: Prediction, picture: bytes) -> Prediction:
    reply = in_words(said.answer, said.explanation, said.choice)
    draw = functools.partial(in_a_notebook, picture, reply, said.evidence or {})
    return dataclasses.replace(said, draw=draw)


def _marked_for_review(
    said: Prediction, unfamiliar: str | None, min_confidence: float | None
) -> Prediction:
    """Confidence says nothing about an unfamiliar row. An answer without one needs review."""
    if unfamiliar:
        return dataclasses.replace(said, needs_review=True, unfamiliar=unfamiliar)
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
