"""Examples in, answers and explanations out."""

import dataclasses
import os
import threading
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar, Unpack

import torch
from PIL import Image

from ofax.common.console import log, progress, showing_progress
from ofax.common.doors import python_door
from ofax.common.hardware import autocast, choose_precision, local_device
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError, check_counts
from ofax.keywords import DecodingKeywords
from ofax.models.answering import (
    answer_batch,
    check_answerable,
    outputs_per_row,
    ranked_in_rotation,
    uncalibrated,
)
from ofax.models.base import Backbone, Batch
from ofax.models.batching import Batching
from ofax.models.loading import load_model, open_cache
from ofax.models.options import GREEDY, REMOTE, Asking, Decoding, ModelOptions
from ofax.models.store import model_digest
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_ASK, Renames
from ofax.readers.fields.pictures import PictureCell, pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import Defaults, TableQuestion, naming, prompt_of, read_questions
from ofax.readers.rows import Fields
from ofax.readers.tables import as_sources
from ofax.readers.tables.chats import Turn
from ofax.records import Example, Inputs, Prediction, Prompt
from ofax.tasks import NAME, TASKS, get_task

T = TypeVar("T")

_USUAL_WIDTH = 4
"""A batch size is for rows with up to so many choices or beams. Wider rows get smaller batches."""

Picture = str | os.PathLike[str] | bytes | Image.Image


@dataclasses.dataclass(frozen=True)
class Question:
    """What a person asked, with every part checked."""

    prompt: Prompt
    decoding: Decoding = GREEDY

    @property
    def width(self) -> int:
        return outputs_per_row(self.prompt, self.decoding)


@dataclasses.dataclass(frozen=True)
class Traits:
    """What jobs need to know of a model, wherever it runs."""

    trained_tasks: Sequence[str]
    inputs: Inputs
    max_new_tokens: int
    instruction: str | None
    reason_first: bool
    temperatures: Mapping[str, float]
    is_local: bool = True
    """Only such a model can rank answers, or score a text that it is given."""


class Predictor:
    """Safe to share between threads, which take turns."""

    def __init__(
        self, model: Backbone, precision: str, device: torch.device, decoding: Decoding = GREEDY
    ) -> None:
        self.model, self.device = model, device
        self.precision, self.decoding = precision, decoding
        self.digest: str | None = None
        """Tells this model from any other, if that was asked for when it was loaded."""
        self._batching = Batching(model, device)
        self._turn = threading.Lock()
        self._warned: set[str] = set()

    @classmethod
    def load(cls, model: str | Asking, *, with_digest: bool = False) -> "Predictor":
        asking = Asking(ModelOptions(model=model)) if isinstance(model, str) else model
        if asking.options.model.startswith(REMOTE):
            from ofax.remote import RemotePredictor

            return RemotePredictor(asking)
        device = local_device()
        precision = choose_precision(asking.precision, device)
        backbone = load_model(asking.options)
        digest = model_digest(backbone) if with_digest else None
        backbone.hold_for_inference(precision)
        predictor = cls(backbone.to(device).eval(), precision, device, asking.decoding)
        predictor.digest = digest
        open_cache(backbone, asking.caching, precision, device)
        return predictor

    @property
    def traits(self) -> Traits:
        model, processor = self.model, self.model.processor
        return Traits(
            model.trained_tasks,
            model.inputs,
            model.max_new_tokens,
            processor.instruction,
            processor.reason_first,
            model.temperatures,
        )

    def remembering(self, folder: Path) -> AbstractContextManager[None]:
        """Replies that cost a request are kept in `folder` until the block has ended well."""
        return nullcontext()

    @property
    def batch_size(self) -> int:
        """The most rows that are tried together, unless the caller says."""
        return self._batching.default_size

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
        cells: dict[str, Any] = {
            "image": image,
            "question": question if text is None else text,
            "context": context,
        }
        cells |= {"choices": choices, "boxes": boxes, "given_answer": answer}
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
                name = self.task_of(question.row, task, self.tasks[0])
                return self.checked_prompt(question, name, defaults, how)

            for question in questions:
                prompt(question)
            step = 4 * (batch_size or self.batch_size)
            with progress("answering", len(questions), unit=" rows") as bar:
                for start in range(0, len(questions), step):
                    prompts = list(map(prompt, questions[start : start + step]))
                    said += self.complete(prompts, batch_size, decoding=how)
                    bar.update(len(prompts))
            self._warn_of_cuts_in(said)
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

    def task_of(self, row: TableRow, stated: str | None, default: str | None) -> str:
        """The row's own task wins where it is one of the model's. Tables have other columns of
        that name, so any other gives way to a stated task, or to the model's only one.
        """
        own = row.one("task").lower()
        if own in self.tasks or (NAME.fullmatch(own) and not self.traits.trained_tasks):
            return own
        task = stated or self.only_task or own or default
        if not task:
            raise self.no_task()
        if own and own != task:
            self._warn_once(f"Rows whose task is none of this model's are asked as {task}.")
        return task

    def checked_prompt(
        self, question: TableQuestion, task: str, defaults: Defaults, decoding: Decoding
    ) -> Prompt:
        with naming(question.row):
            self.check_task(task)
        prompt = prompt_of(question.row, task, question.pictures(), defaults)
        with naming(question.row):
            self.check_one(prompt, decoding)
        return prompt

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

    def warn_of_cuts(self, *, outputs: int, contexts: int) -> None:
        if outputs:
            log.warning(
                f"{outputs:,} output(s) were cut off at {self.traits.max_new_tokens:,} tokens. "
                "Raise --max-new-tokens."
            )
        if contexts:
            log.warning(
                f"{contexts:,} context(s) were too long for the model, and were shortened at "
                "their end."
            )

    def _warn_of_cuts_in(self, said: Sequence[Prediction]) -> None:
        self.warn_of_cuts(
            outputs=sum(prediction.cut for prediction in said),
            contexts=sum(prediction.context_cut for prediction in said),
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
                self._warn_of_cuts_in(said)
                results |= zip(rows, said, strict=True)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)  # They hold the batch's memory.
                for row in rows:
                    results[row] = self.answer_each([questions[row]])[0] if rows[1:] else error
        return [results[row] for row in range(len(questions))]

    def predict(
        self, examples: Sequence[Example], batch_size: int | None = None
    ) -> list[Prediction]:
        return self.complete([get_task(e.task).prompt(e) for e in examples], batch_size)

    def complete(
        self,
        prompts: Sequence[Prompt],
        batch_size: int | None = None,
        decoding: Decoding | None = None,
    ) -> list[Prediction]:
        decoding = decoding or self.decoding
        self._warn_of_the_unfamiliar(prompts, decoding)
        said = self._answers(prompts, batch_size, decoding)
        return [marked_for_review(prediction, decoding.min_confidence) for prediction in said]

    def _warn_of_the_unfamiliar(self, prompts: Sequence[Prompt], decoding: Decoding) -> None:
        """Each warning comes once, however often the model is asked."""
        traits = self.traits
        if not (traits.trained_tasks and traits.is_local):
            return
        warnings = []
        most = traits.inputs.most_pictures
        if any(len(prompt.example.pictures) > most for prompt in prompts):
            warnings.append(f"This model was never trained on more than {most} picture(s) a row.")
        if decoding.min_confidence is not None:
            warnings += (
                f"This model's confidence in {kind} answers is not calibrated, so 0.9 need not "
                "mean nine in ten. Find a threshold for it with --target-accuracy."
                for kind in uncalibrated(self.model, prompts, decoding)
            )
        for warning in warnings:
            self._warn_once(warning)

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning(warning)

    def _answers(
        self, prompts: Sequence[Prompt], batch_size: int | None, decoding: Decoding
    ) -> list[Prediction]:
        return self.in_batches(
            lambda batch: answer_batch(self.model, batch, decoding), prompts, batch_size, decoding
        )

    def check_one(self, prompt: Prompt, decoding: Decoding) -> None:
        check_answerable(self.model, prompt, decoding)

    def check(self, prompts: Iterable[Prompt], decoding: Decoding) -> None:
        """Refuses a prompt that cannot be answered, and names its row."""
        for prompt in prompts:
            try:
                self.check_one(prompt, decoding)
            except OfaxError as error:
                raise OfaxError(f"{prompt.example.place}{error}") from None

    def in_batches(
        self,
        work: Callable[[Batch], Sequence[T]],
        prompts: Sequence[Prompt],
        batch_size: int | None = None,
        decoding: Decoding = GREEDY,
    ) -> list[T]:
        """`work`'s result for each prompt. It gets batches on the device, under inference."""
        self.check(prompts, decoding)
        places_by_width: dict[int, list[int]] = {}
        for place, prompt in enumerate(prompts):
            places_by_width.setdefault(outputs_per_row(prompt, decoding), []).append(place)

        def rows_at(width: int) -> int:
            outputs = (batch_size or self.batch_size) * _USUAL_WIDTH
            return max(outputs // max(width, _USUAL_WIDTH), 1)

        results: dict[int, T] = {}
        with self._turn, self.model.inference(), autocast(self.precision, self.device):
            if decoding.rotate_choices:
                size = rows_at(max(places_by_width, default=1))
                prompts = ranked_in_rotation(self.model, prompts, self._batching, size)
            # A batch pads every row to its widest, so only rows of one width go together.
            for width, places in places_by_width.items():
                alike = [prompts[place] for place in places]
                results |= zip(places, self._batching.map(work, alike, rows_at(width)), strict=True)
        return [results[place] for place in range(len(prompts))]

    def log_probabilities(
        self, prompts: Sequence[Prompt], batch_size: int | None = None
    ) -> list[list[float]]:
        """Of each token of each prompt's target."""

        def of_batch(batch: Batch) -> list[list[float]]:
            logits = self.model(batch).float()
            losses = torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")
            return [own.tolist() for own in losses.cpu().neg().split(list(batch.lengths))]

        return self.in_batches(of_batch, prompts, batch_size)


def marked_for_review(said: Prediction, min_confidence: float | None) -> Prediction:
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
