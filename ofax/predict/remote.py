"""A model behind an address. It cannot train, and it cannot rank."""

import dataclasses
import functools
import hashlib
import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ofax.common.config import Config, flag_of
from ofax.common.console import log
from ofax.common.images import upright_size
from ofax.errors import OfaxError, naming
from ofax.models.boxes import text_with_boxes
from ofax.models.options import REMOTE, Asking, Decoding, Loading
from ofax.models.traits import Traits
from ofax.predict.chat_client import ChatClient
from ofax.records import Example, Prediction, Prompt
from ofax.replies.forgiving import find_answer, read_any
from ofax.tasks import get_task
from ofax.tasks.sameness import words_of

T = TypeVar("T")

_OPENING = {"model", "instruction", "reply_format", "reason_first", "max_new_tokens"}
_CARRIED = {*_OPENING, "batch_size", "sample", "seed", "min_confidence"}
"""The settings that the protocol can carry."""


class RemoteModel:
    precision = "auto"
    batch_size = 8

    def __init__(self, settings: Loading) -> None:
        self._settings = settings
        self._refuse_what_cannot_reach(settings.part(Asking))
        self.client = ChatClient(settings.model.removeprefix(REMOTE))
        stated = settings.model_dump(include={"instruction", "reason_first", "model"})
        stated |= settings.model_dump(include={"reply_format"}, exclude_none=True)
        identity = repr((self.client.address, stated))
        self.digest: str | None = hashlib.sha256(identity.encode()).hexdigest()

    @functools.cached_property
    def traits(self) -> Traits:
        served = Traits.from_json(self.client.served_by_ofax)
        traits = self._settings.applied_to(served)
        for name in ("reply_format", "max_new_tokens"):
            if self.client.served_by_ofax and getattr(traits, name) != getattr(served, name):
                raise self._cannot("reason_first" if self._settings.reason_first else name)
        return traits

    def _cannot(self, setting: str) -> OfaxError:
        return OfaxError(
            f"{self._settings.model} is behind an address, where {flag_of(setting)} cannot reach. "
            "Leave it out."
        )

    def _refuse_what_cannot_reach(self, settings: Config) -> None:
        if others := list(settings.model_dump(exclude_defaults=True, exclude=_CARRIED)):
            raise self._cannot(others[0])

    def check(self, prompt: Prompt, decoding: Decoding) -> None:
        self._refuse_what_cannot_reach(decoding)

    @contextmanager
    def remembering(self, folder: Path) -> Iterator[None]:
        self.client.replies = folder
        try:
            yield
        finally:
            self.client.replies = None
        shutil.rmtree(folder, ignore_errors=True)

    def answer(self, prompts: Sequence[Prompt], decoding: Decoding, size: int) -> list[Prediction]:
        self._refuse_what_cannot_reach(decoding)
        ask = self._ask_ofax if self.client.served_by_ofax else self._ask_in_words
        said = self.side_by_side(lambda prompt: ask(prompt, decoding), prompts, size)
        if empty := sum(not prediction.text for prediction in said):
            name = self._settings.model
            log.warning(f"{name} refused, or said nothing, on {empty:,} of {len(said):,} rows.")
        return said

    def side_by_side(
        self, ask: Callable[[Prompt], T], prompts: Sequence[Prompt], size: int
    ) -> list[T]:
        def naming_the_row(prompt: Prompt) -> T:
            with naming(prompt.example.place or f"The question {prompt.example.question!r:.80}"):
                return ask(prompt)

        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(naming_the_row, prompts))

    def _ask_in_words(self, prompt: Prompt, decoding: Decoding) -> Prediction:
        example = prompt.example
        task = get_task(example.task)
        sampling: dict[str, Any] = {"temperature": 0}
        if decoding.sample:
            sampling = {"temperature": 1, "seed": decoding.seed or 0}
        reply = self.client.chat(
            self.question(prompt),
            example.pictures,
            max_tokens=self.traits.max_new_tokens,
            **sampling,
        )
        said = task.parse(example.id, reply.text, read_any)
        if prompt.given_answer:
            said = _explaining(said, prompt.given_answer, task.spoken(prompt.given_answer))
        else:
            said = dataclasses.replace(said, confidence=_confidence(reply.tokens))
        choice = task.choice(example, said.answer)
        return dataclasses.replace(said, cut=reply.cut, choice=choice, untuned=True)

    def question(self, prompt: Prompt) -> str:
        """The words that a local chat model would get. A known answer is told, not forced."""
        example = prompt.example
        given = prompt.given_answer and get_task(example.task).spoken(prompt.given_answer)
        parts = (
            example.context,
            text_with_boxes(prompt, upright_size(example.image) if example.boxes else (1, 1)),
            f'The right answer is "{given}".' if given else "",
            self.traits.instruction_for(prompt),
        )
        return "\n".join(" ".join(part.split()) for part in parts if part)

    def _ask_ofax(self, prompt: Prompt, decoding: Decoding) -> Prediction:
        """It spells a row in its own model's way, and has fitted its own confidence."""
        traits = self.traits
        if prompt.given_answer and not traits.reply_format.answer_leads:
            raise OfaxError(
                f"{self._settings.model} gives its reason first, so it cannot explain a known "
                "answer from behind an address. Give its folder as --model."
            )
        example = prompt.example
        stated = prompt.own_instruction
        fields = {
            "task": example.task,
            "choices": list(example.choices),
            "boxes": _boxes_in_pixels(example),
            "context": example.context or None,
            "answer": prompt.given_answer,
            "instruction": traits.instruction if stated is None else stated,
            "sample": decoding.sample or None,
            "seed": decoding.seed,
        }
        reply = self.client.chat(example.question, example.pictures, extra_body=fields)
        said = Prediction.from_json(example.id, reply.body)
        return dataclasses.replace(said, choice=get_task(example.task).choice(example, said.answer))


def _confidence(tokens: Sequence[tuple[str, float]]) -> float | None:
    """The probability of the answer's own tokens. The protocol does not show a text's end."""
    start, end = find_answer("".join(piece for piece, _ in tokens))
    log_probs = []
    place = 0
    for piece, log_prob in tokens:
        if place < end and place + len(piece) > start:
            log_probs.append(log_prob)
        place += len(piece)
    return math.exp(math.fsum(log_probs)) if log_probs else None


def _explaining(said: Prediction, answer: str, spoken: str) -> Prediction:
    """A model that is told the answer may give the reason alone, or argue for another answer."""
    if not said.explanation:
        is_bare = words_of(said.text) == words_of(spoken)
        return dataclasses.replace(said, answer=answer, explanation="" if is_bare else said.answer)
    words = f" {words_of(said.answer)} "
    agrees = not said.answer or any(f" {words_of(each)} " in words for each in (answer, spoken))
    return dataclasses.replace(said, answer=answer) if agrees else said


def _boxes_in_pixels(example: Example) -> dict[str, list[float]]:
    if not example.boxes:
        return {}
    size = upright_size(example.image)
    scales = [own / given for own, given in zip(size, example.canvas or size, strict=True)] * 2
    return {
        name: [x * scale for x, scale in zip(box, scales, strict=True)]
        for name, box in example.boxes.items()
    }
