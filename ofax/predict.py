"""Examples in, answers and explanations out."""

import dataclasses
import itertools
import os
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from PIL import Image

from ofax.common.console import log, progress, showing_progress
from ofax.common.hardware import autocast, choose_precision, local_device
from ofax.common.images import check_image, encode_image
from ofax.common.text import field_key
from ofax.errors import OfaxError, check_counts
from ofax.models.answering import answer_batch, ranked_in_rotation
from ofax.models.base import Backbone, Batch
from ofax.models.batching import Batching
from ofax.models.loading import load_model, open_cache
from ofax.models.options import GREEDY, Asking, Decoding, ModelOptions
from ofax.models.store import model_digest
from ofax.readers.rows import is_text
from ofax.records import Example, Prediction, Prompt, checked_box
from ofax.tasks import TASKS, get_task

T = TypeVar("T")


Picture = str | os.PathLike[str] | bytes | Image.Image


@dataclasses.dataclass(frozen=True)
class Question:
    """What a person asked, with every part checked."""

    prompt: Prompt
    decoding: Decoding = GREEDY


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

    @classmethod
    def load(cls, model: str | Asking, *, with_digest: bool = False) -> Self:
        asking = Asking(ModelOptions(model=model)) if isinstance(model, str) else model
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
    def batch_size(self) -> int:
        """The most rows that are tried together, unless the caller says."""
        return self._batching.default_size

    def ask(
        self,
        image: Picture,
        text: str,
        *,
        task: str | None = None,
        choices: Sequence[str] = (),
        boxes: Mapping[str, Sequence[float]] | None = None,
        answer: str | None = None,
        instruction: str | None = None,
        **decoding: Any,
    ) -> Prediction:
        """Answers one question, or explains the given `answer`.

        `boxes` gives, in pixels, each object that the texts name. `decoding` is any of
        `rank_answers`, `rotate_choices`, `beams`, `sample`, `seed` and `ask_why`.
        """
        example = make_example(image, text, task or self.tasks[0], choices, boxes or {})
        prompt = make_prompt(example, answer, instruction)
        return self.answer(Question(prompt, self.decoding.overridden(decoding)))

    def ask_many(
        self,
        rows: Iterable[Any],
        *,
        task: str | None = None,
        instruction: str | None = None,
        batch_size: int | None = None,
        **decoding: Any,
    ) -> list[Prediction]:
        """Answers dictionaries, or the rows of a DataFrame or a dataset, in batches and in order.

        A row has `image` and `text`, and may have `task`, `choices`, `boxes` and `given_answer`.
        """
        from ofax.readers.own.hugging_face import splits

        def question(fields: Any) -> Question:
            row = by_field(fields.values)
            image: Any = row.get("image")
            text = row.get("text") or row.get("question", "")
            if isinstance(image, Mapping):  # As datasets hold a picture.
                image = image.get("bytes") or image.get("path")
            boxes = row.get("boxes") or {}
            if isinstance(boxes, Mapping):  # Arrow gives every row every name.
                boxes = {name: box for name, box in boxes.items() if box is not None}
            try:
                name = row.get("task") or task or self.tasks[0]
                self.check_task(name)
                example = make_example(image, text, name, row.get("choices") or (), boxes)
                return Question(make_prompt(example, row.get("givenanswer"), instruction), how)
            except OfaxError as error:
                raise OfaxError(f"{fields.origin}: {error}") from None

        check_counts(batch_size=batch_size)
        how, said = self.decoding.overridden(decoding), list[Prediction]()
        questions = (question(row) for *_, part in splits(rows) for row in part)
        total = len(rows) if isinstance(rows, Sized) else None
        with showing_progress(), progress("answering", total, unit=" rows") as bar:
            while some := list(itertools.islice(questions, 4 * (batch_size or self.batch_size))):
                said += self.complete([q.prompt for q in some], batch_size, decoding=how)
                bar.update(len(some))
            self.warn_of_cuts(said)
        return said

    @property
    def tasks(self) -> list[str]:
        """Those that the model was trained on, and then the other built-in ones."""
        return list(dict.fromkeys([*self.model.trained_tasks, *TASKS]))

    @property
    def only_task(self) -> str | None:
        """The task that a question need not name."""
        return self.tasks[0] if len(self.model.trained_tasks) == 1 else None

    def check_task(self, task: str) -> None:
        if self.model.trained_tasks and task not in self.tasks:  # It is likely a slip.
            raise OfaxError(f"There is no task {task!r}. This model takes {', '.join(self.tasks)}.")

    def warn_of_cuts(self, said: Iterable[Prediction]) -> None:
        if cut := sum(prediction.cut for prediction in said):
            log.warning(describe_cut(cut, self.model.max_new_tokens))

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
        return self.in_batches(
            lambda batch: answer_batch(self.model, batch, decoding), prompts, batch_size, decoding
        )

    def in_batches(
        self,
        work: Callable[[Batch], Sequence[T]],
        prompts: Sequence[Prompt],
        batch_size: int | None = None,
        decoding: Decoding = GREEDY,
    ) -> list[T]:
        """`work`'s result for each prompt. It gets batches on the device, under inference."""
        outputs_per_row = decoding.beams
        if decoding.rank_answers:
            outputs_per_row = max([outputs_per_row, *(len(p.example.choices) for p in prompts)])
        size = batch_size or max(self.batch_size * 4 // max(4, outputs_per_row), 1)
        with self._turn, self.model.inference(), autocast(self.precision, self.device):
            if decoding.rotate_choices:
                prompts = [ranked_in_rotation(self.model, p, self._batching) for p in prompts]
            return self._batching.map(work, prompts, size)

    def log_probabilities(
        self, prompts: Sequence[Prompt], batch_size: int | None = None
    ) -> list[list[float]]:
        """Of each token of each prompt's target."""

        def of_batch(batch: Batch) -> list[list[float]]:
            logits = self.model(batch).float()
            losses = torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")
            return [own.tolist() for own in losses.neg().split(list(batch.lengths))]

        return self.in_batches(of_batch, prompts, batch_size)


def by_field(cells: Mapping[str, Any]) -> dict[str, Any]:
    """A row's cells that are not empty, whatever the letter case and punctuation of their names."""
    row = {field_key(name): v for name, v in cells.items() if not (isinstance(v, str) and not v)}
    if isinstance(answer := row.get("givenanswer"), int | float):
        row["givenanswer"] = str(answer).removesuffix(".0")
    return row


def describe_cut(count: int, limit: int) -> str:
    return f"{count:,} output(s) were cut off at {limit:,} tokens. Raise --max-new-tokens."


def make_example(
    image: Picture,
    text: str,
    task: str,
    choices: Sequence[str],
    boxes: Mapping[str, Sequence[float]],
) -> Example:
    """An example from what a person typed or sent, with every part checked."""
    if not isinstance(text, str) or not text.strip():
        raise OfaxError("The text is empty. Give a question, or for esnlive a hypothesis.")
    if not isinstance(choices, list | tuple) or not all(isinstance(c, str) for c in choices):
        raise OfaxError("The choices must be a list of texts.")
    if not isinstance(boxes, Mapping):
        raise OfaxError('The boxes must be named, like {"person0": [x1, y1, x2, y2]}.')
    all_text = " ".join([text, *choices])
    if all_text != all_text.encode(errors="replace").decode():
        raise OfaxError("The text holds bytes that are not characters. Send it as UTF-8.")
    checked = {name: checked_box(name, box, all_text) for name, box in boxes.items()}
    example = Example("", task, text.strip(), choices=tuple(choices), boxes=checked)
    get_task(task).check(example)
    return dataclasses.replace(example, image=_image_bytes(image))


def make_prompt(example: Example, answer: object = None, instruction: object = None) -> Prompt:
    """`answer` is one for the model to explain, and `instruction` replaces the model's own."""
    task, given = get_task(example.task), {}
    for name, text in {"answer": answer, "instruction": instruction}.items():
        if text is not None and not (isinstance(text, str) and is_text(text)):
            raise OfaxError(f"The {name} must be a text.")
        given[name] = text
    if given["answer"] is not None and not given["answer"].strip():
        raise OfaxError("The answer to explain is empty. Give one, or leave it out.")
    return dataclasses.replace(
        task.prompt(example),
        given_answer=given["answer"] and task.given(example, given["answer"]),
        own_instruction=given["instruction"],
    )


def _image_bytes(image: Picture) -> bytes:
    if isinstance(image, Image.Image):
        return encode_image(image)
    if isinstance(image, bytes):
        check_image(image, "The image")
        return image
    if not isinstance(image, str | os.PathLike):
        raise OfaxError("The image must be a path, a file's bytes or a Pillow image.")
    if not Path(image).is_file():
        raise OfaxError(f"There is no image {image}. Check the path.")
    data = Path(image).read_bytes()
    check_image(data, os.fspath(image))
    return data
