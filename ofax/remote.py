"""A model behind an address, asked as any other is. It cannot train, and it cannot rank."""

import dataclasses
import hashlib
import itertools
import math
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from ofax.common.images import upright_size
from ofax.errors import OfaxError
from ofax.models.boxes import text_with_boxes
from ofax.models.chat_client import ChatClient
from ofax.models.options import REMOTE, Asking, Decoding
from ofax.predict import Predictor, Traits
from ofax.records import Example, Inputs, Prediction, Prompt
from ofax.tasks import get_task

T = TypeVar("T")

_SIDE_BY_SIDE = 8
_OPENING = {"model", "instruction", "reason_first", "max_new_tokens"}
_DECODING = {"sample", "seed", "min_confidence"}
"""The settings that the protocol can carry."""


class RemotePredictor(Predictor):
    def __init__(self, asking: Asking) -> None:
        options = asking.options
        self._name = options.model
        for name in options.model_dump(exclude_defaults=True, exclude=_OPENING):
            raise self._cannot(name)
        for name in asking.caching.model_dump(exclude_defaults=True):
            raise self._cannot(name)
        if asking.precision != "auto":
            raise self._cannot("precision")
        self._check_decoding(asking.decoding)
        self.client = ChatClient(options.model.removeprefix(REMOTE))
        self.device, self.precision, self.decoding = torch.device("cpu"), "auto", asking.decoding
        self._traits = Traits(
            (),
            Inputs(),
            options.max_new_tokens or 200,
            options.instruction,
            bool(options.reason_first),
            {},
            is_local=False,
        )
        known_by = (self.client.address, self.client.model, self._traits)
        self.digest = hashlib.sha256(repr(known_by).encode()).hexdigest()

    @property
    def traits(self) -> Traits:
        return self._traits

    @property
    def batch_size(self) -> int:
        return _SIDE_BY_SIDE

    def _cannot(self, setting: str) -> OfaxError:
        flag = setting.replace("_", "-")
        return OfaxError(
            f"{self._name} is behind an address, where --{flag} cannot reach. Leave it out."
        )

    def _check_decoding(self, decoding: Decoding) -> None:
        for name in decoding.model_dump(exclude_defaults=True, exclude=_DECODING):
            raise self._cannot(name)

    def check_one(self, prompt: Prompt, decoding: Decoding) -> None:
        self._check_decoding(decoding)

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
        self._check_decoding(decoding)
        ask = self._ask_ofax if self.client.is_ofax else self._ask_in_words
        return self.side_by_side(lambda prompt: ask(prompt, decoding), prompts, batch_size)

    def side_by_side(
        self, ask: Callable[[Prompt], T], prompts: Sequence[Prompt], count: int | None = None
    ) -> list[T]:
        def naming_the_row(prompt: Prompt) -> T:
            try:
                return ask(prompt)
            except OfaxError as error:
                raise OfaxError(f"{prompt.example.place}{error}") from None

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
        )["choices"][0]
        text = (reply["message"].get("content") or "").strip()
        parse = task.parse_reason_first if self.traits.reason_first else task.parse
        said = dataclasses.replace(
            parse(example.id, text), cut=reply.get("finish_reason") == "length"
        )
        if prompt.given_answer:
            said = _explaining(said, prompt.given_answer, task.spoken(prompt.given_answer))
        else:
            tokens = (reply.get("logprobs") or {}).get("content") or []
            said = dataclasses.replace(said, confidence=self._confidence(example, tokens))
        return dataclasses.replace(said, choice=task.choice(example, said.answer))

    def question(self, prompt: Prompt) -> str:
        """The words that a local chat model would get. A known answer is told, not forced."""
        example, traits = prompt.example, self.traits
        usual = prompt.reason_first_instruction if traits.reason_first else prompt.instruction
        stated = (prompt.own_instruction, traits.instruction, usual)
        given = prompt.given_answer and get_task(example.task).spoken(prompt.given_answer)
        parts = (
            example.context,
            text_with_boxes(prompt, upright_size(example.image) if example.boxes else (1, 1)),
            f'The right answer is "{given}".' if given else "",
            next(text for text in stated if text is not None),
        )
        return "\n".join(" ".join(part.split()) for part in parts if part)

    def _confidence(self, example: Example, tokens: Sequence[Mapping[str, Any]]) -> float | None:
        """The probability of the answer's own tokens. The protocol does not show a text's end."""
        task, pieces = get_task(example.task), [token["token"] for token in tokens]
        text = "".join(pieces)
        start, end = task.answer_span(text, reason_first=self.traits.reason_first)
        ends = itertools.accumulate(map(len, pieces))
        own = [
            token["logprob"]
            for token, token_end in zip(tokens, ends, strict=True)
            if token_end > start and token_end - len(token["token"]) < end
        ]
        return math.exp(math.fsum(own)) if own and start < end else None

    def _ask_ofax(self, prompt: Prompt, decoding: Decoding) -> Prediction:
        """It spells a row in its own model's way, and has fitted its own confidence."""
        if self.traits.reason_first:
            raise self._cannot("reason_first")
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
        reply = self.client.chat(example.question, example.pictures, extra_body=fields)
        names = {field.name for field in dataclasses.fields(Prediction)} - {"id"}
        said = Prediction(example.id, **{name: reply[name] for name in names & reply.keys()})
        return dataclasses.replace(said, choice=get_task(example.task).choice(example, said.answer))


def _explaining(said: Prediction, answer: str, spoken: str) -> Prediction:
    """A model that is told the answer may reply with the reason alone."""
    is_reason = not said.explanation and said.text.strip(' ."').casefold() != spoken.casefold()
    explanation = said.text if is_reason else said.explanation
    return dataclasses.replace(said, answer=answer, explanation=explanation)


def _boxes_in_pixels(example: Example) -> dict[str, list[float]]:
    if not example.boxes:
        return {}
    size = upright_size(example.image)
    scales = [own / given for own, given in zip(size, example.canvas or size, strict=True)] * 2
    return {
        name: [x * scale for x, scale in zip(box, scales, strict=True)]
        for name, box in example.boxes.items()
    }
