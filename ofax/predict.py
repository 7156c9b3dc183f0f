"""Examples in, answers and explanations out."""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import torch
from PIL import Image

from ofax.common.console import log
from ofax.common.hardware import autocast, choose_precision, free_memory, local_device
from ofax.common.images import check_image, encode_image
from ofax.common.threads import usable_cores
from ofax.errors import OfaxError
from ofax.models.base import Backbone, Batch
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.models.store import model_digest
from ofax.records import Example, Prediction, Prompt, checked_box
from ofax.tasks import TASKS, get_task

BATCH_SIZE, MAX_BATCH_SIZE = 16, 256


class Predictor:
    """Safe to share between threads, which take turns."""

    def __init__(self, model: Backbone, precision: str, device: torch.device) -> None:
        self.model, self.device = model, device
        self.precision = precision
        self._turn = threading.Lock()

    @classmethod
    def load(cls, model: str | ModelOptions, precision: str = "auto") -> Self:
        options = ModelOptions(model=model) if isinstance(model, str) else model
        device = local_device()
        precision = choose_precision(precision, device)
        return cls(load_model(options).to(device).eval(), precision, device)

    @functools.cached_property
    def digest(self) -> str:
        return model_digest(self.model)

    @functools.cached_property
    def batch_size(self) -> int:
        """On a GPU, the largest power of two that fits, where the model can tell."""
        needed = self.model.generation_bytes(half=self.precision != "fp32")
        if self.device.type != "cuda" or needed is None:
            return BATCH_SIZE
        fitting = max(int(0.8 * free_memory(self.device) / needed), 1)
        return min(1 << (fitting.bit_length() - 1), MAX_BATCH_SIZE)

    def ask(
        self,
        image: str | os.PathLike[str] | bytes | Image.Image,
        text: str,
        *,
        task: str | None = None,
        choices: Sequence[str] = (),
        boxes: Mapping[str, Sequence[float]] | None = None,
    ) -> Prediction:
        """Answers one question. `boxes` gives, in pixels, each object that the texts name."""
        return self.answer(make_example(image, text, task or self.tasks[0], choices, boxes or {}))

    @property
    def tasks(self) -> list[str]:
        """Those that the model was trained on, and then the other built-in ones."""
        return list(dict.fromkeys([*self.model.trained_tasks, *TASKS]))

    def answer(self, example: Example) -> Prediction:
        if self.model.trained_tasks and example.task not in self.tasks:  # It is likely a slip.
            raise OfaxError(
                f"There is no task {example.task!r}. This model takes {', '.join(self.tasks)}."
            )
        (prediction,) = self.predict([example])
        if prediction.cut:
            log.warning(describe_cut(1, self.model.max_new_tokens))
        return prediction

    def predict(
        self, examples: Sequence[Example], batch_size: int | None = None
    ) -> list[Prediction]:
        return self.complete([get_task(e.task).prompt(e) for e in examples], batch_size)

    def complete(
        self,
        prompts: Sequence[Prompt],
        batch_size: int | None = None,
        observe: Callable[[Batch], None] | None = None,
    ) -> list[Prediction]:
        """`observe` sees each batch on the device, so that it can share the encoder's work."""
        model, processor, said = self.model, self.model.processor, {}
        size, threads = batch_size or self.batch_size, min(usable_cores(), 8)
        with self._turn, model.inference(), autocast(self.precision, self.device):
            for batch in processor.batches(prompts, size, threads):
                batch = batch.to(self.device)
                if observe:
                    observe(batch)
                outputs = model.generate(batch, model.max_new_tokens)
                for row, ids, forced_prefix in zip(
                    batch.rows, outputs, batch.inputs["forced_prefixes"], strict=True
                ):
                    example, whole_word = prompts[row].example, processor.whole_word_because
                    parsed = get_task(example.task).parse(
                        example.id, processor.decode(ids), whole_word=whole_word
                    )
                    cut = model.tokens_spent(ids, forced_prefix) > model.max_new_tokens
                    said[row] = dataclasses.replace(parsed, cut=cut)
        return [said[row] for row in range(len(prompts))]

    def log_probabilities(
        self, prompts: Sequence[Prompt], batch_size: int = BATCH_SIZE
    ) -> list[list[float]]:
        """Of each token of each prompt's target."""
        found: list[list[float]] = [[] for _ in prompts]
        with self._turn, self.model.inference(), autocast(self.precision, self.device):
            for batch in self.model.processor.batches(prompts, batch_size):
                batch = batch.to(self.device)
                losses = torch.nn.functional.cross_entropy(
                    self.model(batch).float(), batch.targets, reduction="none"
                )
                for row, own in zip(
                    batch.rows, losses.neg().split(list(batch.lengths)), strict=True
                ):
                    found[row] = own.tolist()
        return found


def describe_cut(count: int, limit: int) -> str:
    return f"{count:,} output(s) were cut off at {limit:,} tokens. Raise --max-new-tokens."


def make_example(
    image: str | os.PathLike[str] | bytes | Image.Image,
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


def _image_bytes(image: str | os.PathLike[str] | bytes | Image.Image) -> bytes:
    if isinstance(image, Image.Image):
        return encode_image(image)
    if isinstance(image, bytes):
        check_image(image, "The image")
        return image
    if not Path(image).is_file():
        raise OfaxError(f"There is no image {image}. Check the path.")
    data = Path(image).read_bytes()
    check_image(data, os.fspath(image))
    return data
