"""A model that runs here. Only such a model can rank answers, or score a text that it is given."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

import torch

from ofax.common.hardware import autocast, choose_precision, local_device
from ofax.errors import naming
from ofax.models.answering import (
    answer_batch,
    check_answerable,
    outputs_per_row,
    ranked_in_rotation,
)
from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.batching import USUAL_WIDTH, Batching
from ofax.models.loading import load_model, open_cache
from ofax.models.options import GREEDY, Caching, Decoding, Loading, ModelOptions
from ofax.models.store import model_digest
from ofax.models.traits import Traits
from ofax.records import Prediction, Prompt
from ofax.replies.answer_first import AuthorsSplit
from ofax.replies.forgiving import read_any
from ofax.tasks import get_task

T = TypeVar("T")


class LocalModel:
    """Safe to share between threads, which take turns."""

    is_identified = True
    refused = ()

    def __init__(self, model: Backbone, precision: str, device: torch.device) -> None:
        self.model = model
        self.precision = precision
        self.device = device
        self.digest: str | None = None
        self._batching = Batching(model, device)
        self.batch_size = self._batching.default_size
        self._turn = threading.Lock()

    @classmethod
    def load(cls, settings: Loading, *, with_digest: bool) -> Self:
        device = local_device()
        precision = choose_precision(settings.precision, device)
        model = load_model(settings.part(ModelOptions))
        if settings.point and model.processor.follows_instructions:
            model.revise(told_to_point=not model.traits.trained_tasks)
        digest = model_digest(model) if with_digest else None
        model.hold_for_inference(precision)
        local = cls(model.to(device).eval(), precision, device)
        local.digest = digest
        open_cache(model, settings.part(Caching), precision, device)
        return local

    @property
    def traits(self) -> Traits:
        return self.model.traits

    def remembering(self, folder: Path) -> AbstractContextManager[None]:
        return nullcontext()

    def check(self, prompt: Prompt, decoding: Decoding) -> None:
        check_answerable(self.model, prompt, decoding)

    def answer(self, prompts: Sequence[Prompt], decoding: Decoding, size: int) -> list[Prediction]:
        said = self.in_batches(
            lambda batch: answer_batch(self.model, batch, decoding), prompts, size, decoding
        )
        return list(map(self._as_tuned, prompts, said))

    def _as_tuned(self, prompt: Prompt, said: Prediction) -> Prediction:
        """Where ofax has not taught a model the task, it replies in its own way."""
        form = self.model.processor.reply_format
        if prompt.example.task in self.traits.trained_tasks or isinstance(form, AuthorsSplit):
            return said
        if prompt.given_answer or said.probabilities or not form.answer_leads:  # It was made to.
            return replace(said, untuned=True)
        read = get_task(prompt.example.task).parse(said.id, said.text, read_any)
        return replace(said, answer=read.answer, explanation=read.explanation, untuned=True)

    def in_batches(
        self,
        work: Callable[[Batch], Sequence[T]],
        prompts: Sequence[Prompt],
        size: int | None = None,
        decoding: Decoding = GREEDY,
    ) -> list[T]:
        """`work`'s result for each prompt. It gets batches on the device, under inference."""
        places_by_width: dict[int, list[int]] = {}
        for place, prompt in enumerate(prompts):
            with naming(prompt.example.place):
                self.check(prompt, decoding)
            places_by_width.setdefault(outputs_per_row(prompt, decoding), []).append(place)

        def rows_at(width: int) -> int:
            outputs = (size or self.batch_size) * USUAL_WIDTH
            return max(outputs // max(width, USUAL_WIDTH), 1)

        results: dict[int, T] = {}
        with self._turn, self.model.inference(), autocast(self.precision, self.device):
            if decoding.rotate_choices:
                widest = max(places_by_width, default=1)
                prompts = ranked_in_rotation(self.model, prompts, self._batching, rows_at(widest))
            # A batch pads every row to its widest, so only rows of one width go together.
            for width, places in places_by_width.items():
                alike = [prompts[place] for place in places]
                results |= zip(places, self._batching.map(work, alike, rows_at(width)), strict=True)
        return [results[place] for place in range(len(prompts))]

    def log_probabilities(self, prompts: Sequence[Prompt]) -> list[list[float]]:
        """Of each token of each prompt's target."""

        def of_batch(batch: Batch) -> list[list[float]]:
            logits = self.model(batch).float()
            losses = torch.nn.functional.cross_entropy(logits, batch.targets, reduction="none")
            return [own.tolist() for own in losses.cpu().neg().split(list(batch.lengths))]

        return self.in_batches(of_batch, prompts)
