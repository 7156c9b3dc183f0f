"""A model behind an address. It cannot train, and only `ofax serve` can rank."""

import dataclasses
import functools
import hashlib
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ofax.common.config import Config, flag_of
from ofax.common.console import log
from ofax.common.images import portable, upright_size
from ofax.errors import OfaxError, naming
from ofax.models.boxes import read_reply, resized_size, text_with_boxes
from ofax.models.options import REMOTE, Decoding, Loading
from ofax.models.traits import Traits
from ofax.predict.chat_client import ChatClient
from ofax.predict.waiting import side_by_side
from ofax.records import Example, Prediction, Prompt, rescaled
from ofax.replies.boxes import THOUSANDTHS, Scale, form_of_family
from ofax.replies.forgiving import read_any
from ofax.tasks import get_task
from ofax.tasks.sameness import words_of

T = TypeVar("T")

_OPENING = {"model", "instruction", "reply_format", "reason_first", "max_new_tokens"}
_CARRIED = {*_OPENING, "max_pixels", "point", "batch_size", "sample", "seed", "min_confidence"}
"""The settings that the protocol can carry."""
_QWEN_2_5 = (28, 3136, 12_845_056)
"""The side of a token, and the fewest and the most pixels."""


class RemoteModel:
    precision = "auto"
    batch_size = 8

    def __init__(self, settings: Loading) -> None:
        self._settings = settings
        self._refuse_what_cannot_reach(settings.part(Loading))
        self.client = ChatClient(settings.model.removeprefix(REMOTE))
        self._refuse_decoding(settings.part(Decoding))
        served = self.client.served_by_ofax
        self.is_identified = bool(served.get("digest"))
        stated = settings.model_dump(include={"instruction", "reason_first", "model"})
        stated |= settings.model_dump(include={"reply_format", "max_pixels"}, exclude_none=True)
        self._is_told_to_point = bool(settings.point) and not served
        if self._is_told_to_point:
            stated["point"] = True
        self._box_form = form_of_family(self.client.model, otherwise=THOUSANDTHS)
        if self.is_identified:
            stated["served"] = [served["digest"], served["precision"], served["temperatures"]]
        identity = repr((self.client.address, stated))
        self.digest: str | None = hashlib.sha256(identity.encode()).hexdigest()

    @property
    def refused(self) -> list[str]:
        return sorted(self.client.refused)

    @functools.cached_property
    def traits(self) -> Traits:
        served = Traits.from_json(self.client.served_by_ofax)
        settings = self._settings
        if self.client.served_by_ofax and not settings.instruction:  # It then adds its model's.
            settings = settings.replace(instruction=None)
        traits = settings.applied_to(served)
        for name in ("reply_format", "max_new_tokens"):
            if self.client.served_by_ofax and getattr(traits, name) != getattr(served, name):
                raise self._cannot("reason_first" if self._settings.reason_first else name)
        return dataclasses.replace(traits, told_to_point=self._is_told_to_point)

    def _cannot(self, setting: str) -> OfaxError:
        return OfaxError(
            f"{self._settings.model} is behind an address, where {flag_of(setting)} cannot reach. "
            "Leave it out."
        )

    def _refuse_what_cannot_reach(self, settings: Config) -> None:
        if others := list(settings.model_dump(exclude_defaults=True, exclude=_CARRIED)):
            raise self._cannot(others[0])

    def _refuse_decoding(self, decoding: Decoding) -> None:
        if not self.client.served_by_ofax:
            self._refuse_what_cannot_reach(decoding)

    def check(self, prompt: Prompt, decoding: Decoding) -> None:
        self._refuse_decoding(decoding)

    @contextmanager
    def remembering(self, folder: Path) -> Iterator[None]:
        self.client.replies = folder
        try:
            yield
        finally:
            self.client.replies = None
        shutil.rmtree(folder, ignore_errors=True)

    def answer(self, prompts: Sequence[Prompt], decoding: Decoding, size: int) -> list[Prediction]:
        self._refuse_decoding(decoding)
        ask = self._ask_ofax if self.client.served_by_ofax else self._ask_in_words
        said = self.side_by_side(lambda prompt: ask(prompt, decoding), prompts, size)
        if empty := sum(not prediction.text for prediction in said):
            name = self._settings.model
            log.warning(f"{name} refused, or said nothing, on {empty:,} of {len(said):,} rows.")
        return said

    def side_by_side(
        self, ask: Callable[[Prompt], T], prompts: Sequence[Prompt], size: int
    ) -> list[T]:
        stopped = threading.Event()

        def naming_the_row(prompt: Prompt) -> T:
            self.client.job.stopped = stopped
            with naming(prompt.example.place or f"The question {prompt.example.question!r:.80}"):
                return ask(prompt)

        return side_by_side(naming_the_row, prompts, size, stopped, self.client.address)

    def pictures(self, example: Example) -> list[bytes]:
        """`ofax serve` decodes a file just as this process would, so it gets each as it is."""
        limit = self._settings.max_pixels
        if self.client.served_by_ofax and not limit:
            return list(example.pictures)
        return [portable(picture, limit) for picture in example.pictures]

    def _ask_in_words(self, prompt: Prompt, decoding: Decoding) -> Prediction:
        example = prompt.example
        task = get_task(example.task)
        sampling: dict[str, Any] = {"temperature": 0}
        if decoding.sample:
            sampling = {"temperature": 1, "seed": decoding.seed or 0}
        fields = {"max_tokens": self.traits.max_new_tokens, "logprobs": True, **sampling}
        pictures = self.pictures(example)
        reply = self.client.chat(self.question(prompt), pictures, fields)
        form = self._box_form if self._is_told_to_point else None
        said = read_reply(example, reply.text, read_any, form, lambda *_: self._scale(pictures[0]))
        if prompt.given_answer:
            said = _explaining(said, prompt.given_answer, task.spoken(prompt.given_answer))
        else:
            said = dataclasses.replace(said, confidence=reply.confidence())
        choice = task.choice(example, said.answer)
        return dataclasses.replace(said, cut=reply.cut, choice=choice, untuned=True)

    def _scale(self, sent: bytes) -> Scale:
        """Qwen2.5-VL counts the pixels that it sees, which are taken to be its own default's."""
        if top := self._box_form.top:
            return top, top
        return resized_size(upright_size(sent), *_QWEN_2_5)

    def question(self, prompt: Prompt) -> str:
        """The words that a local chat model would get. A known answer is told, not forced."""
        example = prompt.example
        given = prompt.given_answer and get_task(example.task).spoken(prompt.given_answer)
        parts = (
            example.context,
            text_with_boxes(prompt, upright_size(example.image) if example.boxes else (1, 1)),
            f'The right answer is "{given}".' if given else "",
            self.traits.instruction_for(prompt),
            self._box_form.request if self._is_told_to_point and example.image else "",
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
        pictures = self.pictures(example)
        fields = {
            "task": example.task,
            "choices": list(example.choices),
            "boxes": _boxes_in_pixels(example, pictures),
            "context": example.context or None,
            "given_answer": prompt.given_answer,
            "instruction": self._settings.instruction if stated is None else stated,
            **decoding.model_dump(),
        }
        reply = self.client.chat(example.question, pictures, fields)
        said = Prediction.from_json(example.id, reply.body)
        if said.evidence:  # Its picture may have been sent smaller.
            canvas = example.canvas or upright_size(example.image)
            evidence = rescaled(said.evidence, upright_size(pictures[0]), canvas)
            said = dataclasses.replace(said, evidence=evidence)
        return dataclasses.replace(said, choice=get_task(example.task).choice(example, said.answer))


def _explaining(said: Prediction, answer: str, spoken: str) -> Prediction:
    """A model that is told the answer may give the reason alone, or argue for another answer."""
    if not said.explanation:
        is_bare = words_of(said.text) == words_of(spoken)
        return dataclasses.replace(said, answer=answer, explanation="" if is_bare else said.answer)
    words = f" {words_of(said.answer)} "
    agrees = not said.answer or any(f" {words_of(each)} " in words for each in (answer, spoken))
    return dataclasses.replace(said, answer=answer) if agrees else said


def _boxes_in_pixels(example: Example, sent: Sequence[bytes]) -> dict[str, list[float]]:
    if not example.boxes:
        return {}
    canvas = example.canvas or upright_size(example.image)
    scales = [own / given for own, given in zip(upright_size(sent[0]), canvas, strict=True)] * 2
    return {
        name: [x * scale for x, scale in zip(box, scales, strict=True)]
        for name, box in example.boxes.items()
    }
