"""A model behind an address, asked as any other is. It cannot train, and it cannot rank."""

import dataclasses
import hashlib
import math
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from ofax.common.config import Config, flag_of
from ofax.common.console import log
from ofax.common.images import upright_size
from ofax.errors import OfaxError
from ofax.models.boxes import text_with_boxes
from ofax.models.chat_client import ChatClient
from ofax.models.decoding import MAX_NEW_TOKENS
from ofax.models.options import REMOTE, Asking, Decoding
from ofax.predict import Predictor, Traits
from ofax.records import Example, Inputs, Prediction, Prompt
from ofax.tasks import get_task
from ofax.tasks.vqa_answers import normalise

T = TypeVar("T")

_SIDE_BY_SIDE = 8
_MARKUP = re.compile(r"<think>.*?(?:</think>|$)|\*\*", re.DOTALL)
"""What chat models add to a reply, and is no part of its answer or its reason."""
_OPENING = {"model", "instruction", "reason_first", "max_new_tokens"}
_DECODING = {"sample", "seed", "min_confidence"}
"""The settings that the protocol can carry."""


class RemotePredictor(Predictor):
    def __init__(self, asking: Asking) -> None:
        options = asking.options
        self._name = options.model
        self._refuse_all_but(options, _OPENING)
        self._refuse_all_but(asking.caching, set())
        if asking.precision != "auto":
            raise self._cannot("precision")
        self._refuse_all_but(asking.decoding, _DECODING)
        self.client = ChatClient(options.model.removeprefix(REMOTE))
        self.device, self.precision, self.decoding = torch.device("cpu"), "auto", asking.decoding
        self._options = options
        stated = options.model_dump(include=_OPENING - {"max_new_tokens"})
        self.digest = hashlib.sha256(repr((self.client.address, stated)).encode()).hexdigest()

    @property
    def traits(self) -> Traits:
        options, served = self._options, self.client.served_by_ofax
        return Traits(
            trained_tasks=served.get("trained_tasks", ()),
            inputs=Inputs(**served.get("inputs", {})),
            max_new_tokens=served.get("max_new_tokens") or options.max_new_tokens or MAX_NEW_TOKENS,
            instruction=options.instruction,
            reason_first=served.get("reason_first", bool(options.reason_first)),
            temperatures={},
            is_local=False,
        )

    @property
    def batch_size(self) -> int:
        return _SIDE_BY_SIDE

    def _cannot(self, setting: str) -> OfaxError:
        return OfaxError(
            f"{self._name} is behind an address, where {flag_of(setting)} cannot reach. "
            "Leave it out."
        )

    def _refuse_all_but(self, settings: Config, allowed: set[str]) -> None:
        if others := list(settings.model_dump(exclude_defaults=True, exclude=allowed)):
            raise self._cannot(others[0])

    def check_one(self, prompt: Prompt, decoding: Decoding) -> None:
        self._refuse_all_but(decoding, _DECODING)

    @contextmanager
    def remembering(self, folder: Path) -> Iterator[None]:
        self.client.replies = folder
        try:
            yield
        finally:
            self.client.replies = None
        shutil.rmtree(folder, ignore_errors=True)

    def in_batches(self, *_: Any, **__: Any) -> list[Any]:
        raise OfaxError(f"{self._name} is behind an address, so it cannot score a given text.")

    def _answers(
        self, prompts: Sequence[Prompt], batch_size: int | None, decoding: Decoding
    ) -> list[Prediction]:
        self._refuse_all_but(decoding, _DECODING)
        ask = self._ask_ofax if self.client.served_by_ofax else self._ask_in_words
        said = self.side_by_side(lambda prompt: ask(prompt, decoding), prompts, batch_size)
        if empty := sum(not prediction.text for prediction in said):
            log.warning(
                f"{self._name} refused, or said nothing, on {empty:,} of {len(said):,} rows."
            )
        return said

    def side_by_side(
        self, ask: Callable[[Prompt], T], prompts: Sequence[Prompt], count: int | None = None
    ) -> list[T]:
        def naming_the_row(prompt: Prompt) -> T:
            try:
                return ask(prompt)
            except OfaxError as error:
                place = prompt.example.place or f"The question {prompt.example.question!r:.80}: "
                raise OfaxError(f"{place}{error}") from None

        with ThreadPoolExecutor(count or self.batch_size) as pool:
            return list(pool.map(naming_the_row, prompts))

    def _ask_in_words(self, prompt: Prompt, decoding: Decoding) -> Prediction:
        example, task = prompt.example, get_task(prompt.example.task)
        sampling = {"temperature": 1, "seed": decoding.seed or 0}
        reply = self.client.chat(
            self.question(prompt),
            example.pictures,
            max_tokens=self.traits.max_new_tokens,
            **(sampling if decoding.sample else {"temperature": 0}),
        )
        parse = task.parse_reason_first if self.traits.reason_first else task.parse
        said = parse(example.id, _MARKUP.sub("", reply.text).strip())
        answer = task.meant(said.answer.removesuffix(","))
        said = dataclasses.replace(said, answer=answer, text=reply.text, cut=reply.cut)
        if prompt.given_answer:
            said = _explaining(said, prompt.given_answer, task.spoken(prompt.given_answer))
        else:
            said = dataclasses.replace(said, confidence=self._confidence(example, reply.tokens))
        return dataclasses.replace(said, choice=task.choice(example, said.answer))

    def question(self, prompt: Prompt) -> str:
        """The words that a local chat model would get. A known answer is told, not forced."""
        example, traits = prompt.example, self.traits
        given = prompt.given_answer and get_task(example.task).spoken(prompt.given_answer)
        parts = (
            example.context,
            text_with_boxes(prompt, upright_size(example.image) if example.boxes else (1, 1)),
            f'The right answer is "{given}".' if given else "",
            prompt.instruction_for(traits.instruction, reason_first=traits.reason_first),
        )
        return "\n".join(" ".join(part.split()) for part in parts if part)

    def _confidence(self, example: Example, tokens: Sequence[tuple[str, float]]) -> float | None:
        """The probability of the answer's own tokens. The protocol does not show a text's end."""
        text = "".join(piece for piece, _ in tokens)
        text = _MARKUP.sub(lambda match: " " * len(match[0]), text)
        start, end = get_task(example.task).answer_span(text, reason_first=self.traits.reason_first)
        start = end - len(text[start:end].lstrip())
        own, place = [], 0
        for piece, log_prob in tokens:
            if place < end and place + len(piece) > start:
                own.append(log_prob)
            place += len(piece)
        return math.exp(math.fsum(own)) if start < end else None

    def _ask_ofax(self, prompt: Prompt, decoding: Decoding) -> Prediction:
        """It spells a row in its own model's way, and has fitted its own confidence."""
        for name in ("reason_first", "max_new_tokens"):
            if getattr(self._options, name) not in (None, getattr(self.traits, name)):
                raise self._cannot(name)
        if prompt.given_answer and self.traits.reason_first:
            raise OfaxError(
                f"{self._name} gives its reason first, so it cannot explain a known answer from "
                "behind an address. Give its folder as --model."
            )
        example = prompt.example
        stated = prompt.own_instruction
        fields = {
            "task": example.task,
            "choices": list(example.choices),
            "boxes": _boxes_in_pixels(example),
            "context": example.context or None,
            "answer": prompt.given_answer,
            "instruction": self.traits.instruction if stated is None else stated,
            "sample": decoding.sample or None,
            "seed": decoding.seed,
        }
        reply = self.client.chat(example.question, example.pictures, extra_body=fields).body
        names = {field.name for field in dataclasses.fields(Prediction)} - {"id"}
        said = Prediction(example.id, **{name: reply[name] for name in names & reply.keys()})
        return dataclasses.replace(said, choice=get_task(example.task).choice(example, said.answer))


def _explaining(said: Prediction, answer: str, spoken: str) -> Prediction:
    """A model that is told the answer may give the reason alone, or argue for another answer."""
    if not said.explanation:
        is_bare = normalise(said.text) == normalise(spoken)
        return dataclasses.replace(said, answer=answer, explanation="" if is_bare else said.answer)
    words = f" {normalise(said.answer)} "
    agrees = not said.answer or any(f" {normalise(each)} " in words for each in (answer, spoken))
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
