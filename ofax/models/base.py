"""What the trainer and the predictor need from any model.

Shapes: B examples, N real target tokens in a batch, V vocabulary entries.
"""

import dataclasses
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ofax.common.cache import DiskCache
from ofax.common.console import log
from ofax.common.hardware import reliable_kernels
from ofax.common.threads import Waiting, ordered_map, usable_cores
from ofax.errors import naming
from ofax.models.batch import Batch, Encoded, Picture, Row, by_picture
from ofax.models.decoding import Output, Search
from ofax.models.options import Caching, ModelOptions
from ofax.models.traits import Traits
from ofax.records import Example, Prompt, Size, Target, boxes_in
from ofax.replies import ReplyFormat
from ofax.replies.boxes import BOX_FORMS, UNKNOWN, BoxForm, Scale

THREADS = min(usable_cores(), 8)
"""That make pixels."""

Gather = Callable[[Tensor], Tensor]
"""Gives a parameter's whole value, which under ZeRO-3 is spread over the ranks."""


PIXEL_BYTES = 256 << 20
"""The pixels that are made ahead for a step, or for its next batch. One frame can take 50 MB."""


_SHORT = 160
"""No model cuts a text of fewer characters, so such a row is not tokenized twice."""


@dataclass(frozen=True)
class Adapter:
    """As PEFT stores one."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class Base:
    """The model under an adapter, as the adapter's run held it."""

    name: str
    dtype: str
    quantized: bool


class Processor(ABC):
    """Turns prompts into a backbone's tensors, and its token ids back into text."""

    end_tokens: Sequence[int]
    coordinate_tokens: Sequence[int]
    """Those with which it writes a coordinate, from the lowest to the highest."""
    family_box_form: BoxForm
    follows_instructions = False
    traits = Traits()
    _told_of_cut_context = False

    @functools.cached_property
    def waiting(self) -> Waiting:
        """For pixels, by the thread that runs the model."""
        return Waiting()

    @property
    def reply_format(self) -> ReplyFormat:
        return self.traits.reply_format

    @property
    def box_form(self) -> BoxForm:
        return BOX_FORMS[self.traits.box_form] if self.traits.box_form else self.family_box_form

    @abstractmethod
    def box_scale(self, size: Size, pictures: int) -> Scale:
        """For the first of a row's pictures, which has that size."""

    def box_text(self, example: Example, target: Target, size: Size) -> str:
        """What follows the reason and the mark. Empty if the reply has no boxes."""
        if not (target.points and target.explanation and self.traits.points_in(example.task)):
            return ""
        if target.evidence is None:
            return UNKNOWN
        evidence = {self.as_text(phrase): own for phrase, own in target.evidence.items()}
        scale = self.box_scale(size, len(example.pictures))
        return self.box_form.write(evidence, example.canvas or size, scale)

    def as_text(self, text: str) -> str:
        """Keeps a text that spells `<image>` or the like from being read as that token."""
        return text

    @abstractmethod
    def describe(self) -> str:
        """The settings by which it differs from another processor of its class."""

    @abstractmethod
    def prepare_image(self, *files: bytes, with_pixels: bool = True) -> Any:
        """What `encode` needs of a row's pictures. Threads may call this side by side."""

    @abstractmethod
    def encode(self, prompt: Prompt, image: Any) -> Encoded: ...

    @abstractmethod
    def make_pixels(self, *files: bytes) -> Mapping[str, Tensor]: ...

    @abstractmethod
    def question(self, prompt: Prompt, image_size: tuple[int, int]) -> str:
        """The text that the model reads beside the picture."""

    @abstractmethod
    def check_length(self, prompt: Prompt) -> None:
        """Refuses a prompt that the model could not read to its end."""

    def check_whole(self, prompt: Prompt) -> None:
        """Refuses a training row of which the model would get only a part."""
        target = prompt.target or Target("", "")
        reply = self.reply_format.write(target) + self.box_text(prompt.example, target, (1, 1))
        if len(prompt.text + prompt.example.instruction + reply) < _SHORT:
            return
        with naming(prompt.example.place):
            self.check_length(prompt)
            self.check_reply(prompt)

    def check_reply(self, prompt: Prompt) -> None:  # noqa: B027
        """Refuses a target that the model could not say to its end."""

    @abstractmethod
    def reply_ids(self, text: str) -> list[int]:
        """The tokens with which a model would start to say `text`."""

    @abstractmethod
    def collate(self, examples: Sequence[Encoded]) -> dict[str, Any]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def ids_after(self, start: str, reply: str) -> list[int]:
        """The tokens of the rest of a reply, as they stand after its start."""
        return self.reply_ids(reply)[len(self.reply_ids(start)) :]

    def answer_span(self, target: Target, length: int) -> range:
        """Where the answer stands among a target's `length` tokens."""
        form = self.reply_format
        if form.answer_leads:
            return range(min(len(self.reply_ids(target.answer)), length))
        conclusion = self.ids_after(form.opening(""), form.write(Target(target.answer, "")))
        return range(max(length - 1 - len(conclusion), 0), length - 1)

    def _weights(self, target: Target | None, encoded: Encoded) -> list[float]:
        if target is None:
            return [1.0] * len(encoded.target)
        of_boxes = float(target.evidence is not None)
        return [
            of_boxes if at in encoded.boxes else weight * target.words_weight
            for at, weight in enumerate(self._word_weights(target, len(encoded.target)))
        ]

    def _word_weights(self, target: Target, length: int) -> list[float]:
        if target.answer_weight == 1 and target.has_reason:
            return [1.0] * length
        answer, learnt = self.answer_span(target, length), range(length)
        if not target.has_reason and self.reply_format.answer_leads:
            learnt = range(len(self.reply_ids(self.reply_format.opening(target.answer))))
        elif not target.has_reason:
            learnt = range(answer.start, length)
        return [
            target.answer_weight if at in answer else float(at in learnt) for at in range(length)
        ]

    def needs_pixels(self, picture: Picture) -> bool:
        return not picture.pixels

    def pixels_of(self, pictures: Sequence[Picture]) -> Iterator[Mapping[str, Tensor]]:
        """Those that were left out are made on other threads, a few ahead of their use."""
        lacking = (picture.data for picture in pictures if not picture.pixels)
        made = ordered_map(lambda data: self.make_pixels(*data), lacking, THREADS, 4 * THREADS)
        awaited = self.waiting.on(made)
        return (picture.pixels or next(awaited) for picture in pictures)

    def with_pixels(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """While a batch is in use, other threads make the pixels that the next one lacks."""
        return self.waiting.on(ordered_map(self._filled, batches, threads=1, ahead=1))

    def _filled(self, batch: Batch) -> Batch:
        pictures = batch.inputs.get("pictures", ())
        lacking = {each.key: each.data for each in pictures if self.needs_pixels(each)}
        made = ordered_map(lambda data: self.make_pixels(*data), lacking.values(), THREADS, THREADS)
        pixels: dict[bytes, Mapping[str, Tensor]] = {}
        room = PIXEL_BYTES
        for key, tensors in zip(lacking, made, strict=True):
            pixels[key] = tensors
            if (room := room - sum(tensor.nbytes for tensor in tensors.values())) < 0:
                break
        if not pixels:
            return batch
        filled = [dataclasses.replace(p, pixels=pixels.get(p.key, p.pixels)) for p in pictures]
        return dataclasses.replace(batch, inputs=batch.inputs | {"pictures": filled})

    def encode_all(self, prompts: Iterable[Prompt], threads: int = 1) -> list[Row]:
        """The shortest prompt comes first. An image that several share is decoded once."""
        sharing: dict[tuple[bytes, ...], list[tuple[int, Prompt]]] = {}
        for place, prompt in enumerate(prompts):
            sharing.setdefault(prompt.example.pictures, []).append((place, prompt))
        rows = []
        pixel_bytes = 0

        def prepare(files: tuple[bytes, ...]) -> Any:
            return self.prepare_image(*files, with_pixels=pixel_bytes < PIXEL_BYTES)

        images = ordered_map(prepare, sharing, threads, ahead=threads)
        for image, group in zip(images, sharing.values(), strict=True):
            encoded = [self.encode(prompt, image) for _, prompt in group]
            pixel_bytes += encoded[0].picture.pixel_bytes
            for (place, prompt), own in zip(group, encoded, strict=True):
                if own.context_cut:
                    self._tell_of_cut_context(prompt)
                is_kept = pixel_bytes <= PIXEL_BYTES
                rows.append(Row(place, prompt, own if is_kept else own.without_pixels()))
        # Targets play no part in the order, so scoring and plain prediction form the same batches.
        return sorted(rows, key=lambda row: (len(row.encoded.source), row.place))

    def _tell_of_cut_context(self, prompt: Prompt) -> None:
        if prompt.example.id and not self._told_of_cut_context:
            self._told_of_cut_context = True
            log.warning(
                f"The {prompt.example.task} row {prompt.example.id} is too long for this model, so "
                "the end of its context is left out. Other rows like it are not named."
            )

    def batch(self, rows: Sequence[Row], *, shares: bool = False) -> Batch:
        examples = [row.encoded for row in rows]
        targets = [token for example in examples for token in example.target]
        weights = [
            weight for row in rows for weight in self._weights(row.prompt.target, row.encoded)
        ]
        strides = [stride for row in rows for stride in _shared_strides(row)]
        return Batch(
            inputs=self.collate(examples),
            targets=torch.tensor(targets, dtype=torch.long),
            rows=tuple(row.place for row in rows),
            lengths=tuple(len(example.target) for example in examples),
            prompts=tuple(row.prompt for row in rows),
            encoded=tuple(example.without_pixels() for example in examples),
            shares=shares,
            weights=torch.tensor(weights) if set(weights) - {1} else None,
            strides=torch.tensor(strides) if any(strides) else None,
        )

    def batches(
        self, prompts: Iterable[Prompt], size: int, *, shares: bool = False
    ) -> Iterator[Batch]:
        """Batches of prompts of similar length."""
        rows = self.encode_all(prompts)
        return self.in_batches(by_picture(rows, size) if shares else rows, size, shares=shares)

    def in_batches(self, rows: Sequence[Row], size: int, *, shares: bool) -> Iterator[Batch]:
        for start in range(0, len(rows), size):
            yield self.batch(rows[start : start + size], shares=shares)


def _shared_strides(row: Row) -> list[float]:
    target = row.prompt.target
    boxes = max(len(boxes_in(target.evidence if target else None)), 1)
    return [row.encoded.strides.get(at, 0.0) / boxes for at in range(len(row.encoded.target))]


class Backbone(nn.Module, ABC):
    """A model with its processor. Trained weights are fp32; autocast lowers the precision."""

    kind: ClassVar[str]
    """Its name in `BACKBONES` and in a model folder's config.json."""

    processor: Processor
    max_positions: float = math.inf
    pretrained = True
    """False if the weights began as random ones, however long they have trained since."""

    @property
    def traits(self) -> Traits:
        return self.processor.traits

    def revise(self, **traits: Any) -> None:
        self.processor.traits = dataclasses.replace(self.traits, **traits)

    @classmethod
    @abstractmethod
    def from_folder(cls, folder: Path, options: ModelOptions) -> Self:
        """Opens what `save_setup` and `tensors` wrote."""

    @classmethod
    @abstractmethod
    def from_setup(cls, folder: Path, options: ModelOptions) -> Self:
        """Opens what `save_setup` wrote. The weights are then arbitrary."""

    @abstractmethod
    def save_setup(self, folder: Path) -> dict[str, Any]:
        """Writes the tokenizer and the like, and returns the content of config.json."""

    @abstractmethod
    def prepare_training(self, options: ModelOptions) -> None:
        """Sets dropout, freezes what should not train, and adds adapters."""

    def blocks(self) -> list[nn.Module]:
        """Modules whose parameters ZeRO-3 must gather all at once, on entering them."""
        return []

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Logits [N, V] for `batch.targets`."""

    @abstractmethod
    def reply_logits(self, batch: Batch, replies: Sequence[Sequence[int]]) -> Tensor:
        """Logits for every token of `replies`, in order. Each example has the same number of
        them, and is encoded once for all.
        """

    @abstractmethod
    def generate(self, batch: Batch, search: Search) -> list[Output]: ...

    @abstractmethod
    def set_compiled(self, on: bool, backend: Any = "inductor") -> None:
        """Has training go through torch.compile, or not."""

    def forget_batch(self) -> None:
        """Frees what `inference` keeps on the device for reuse, after memory has run out."""

    def hold_for_training(
        self, options: ModelOptions, precision: str, device: torch.device
    ) -> None:
        """Gives each weight the type in which a run keeps it. This follows `prepare_training`."""

    def hold_for_inference(self, precision: str) -> None:
        """Lowers for good those weights that autocast would lower in every pass."""

    def cache_features(
        self, caching: Caching, precision: str, device: torch.device
    ) -> DiskCache | None:
        """From now on, keeps its frozen tower's outputs on disk. None if it has no such tower.

        The weights must have their final values and types.
        """
        return None

    def encoding_so_far(self) -> tuple[int, float]:
        """The pictures whose features it has cached, and the seconds that making those took."""
        return 0, 0.0

    def aim_adapters(self, batches: Sequence[Batch]) -> None:
        """Turns fresh adapters to the directions in which these rows' activations differ most."""

    def order_location_tokens(self) -> None:
        """If its tokens for places are random, makes those of near places alike."""

    def tower_parameters(self) -> list[nn.Parameter]:
        """Those of a frozen tower, which a pass skips for pictures that it has seen."""
        return []

    def keep_tower_whole(self, device: torch.device) -> None:
        """Call before ZeRO-3 divides the weights. A module's call is then a collective, which no
        rank may skip. So a frozen tower runs as a copy that DeepSpeed does not know of.
        """

    def untrained(self) -> dict[str, Tensor]:
        """The frozen weights and the buffers."""
        tensors = {id(t): (name, t) for name, t in self.state_dict(keep_vars=True).items()}
        return {name: tensor for name, tensor in tensors.values() if not tensor.requires_grad}

    def flops(self, batch: Batch) -> int | None:
        """The arithmetic that training on `batch` needs, if the backbone can count it."""
        return None

    def tensors(self, gather: Gather) -> Iterator[tuple[str, Tensor]]:
        """The weights to save, one at a time, in the order of their names."""
        for name, tensor in sorted(self.distinct_tensors().items()):
            yield name, gather(tensor)

    def published(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        """Its `tensors`, under the names by which other programs know them."""
        return dict(tensors)

    def distinct_tensors(self) -> dict[str, Tensor]:
        """One that is tied to another comes once, under its first name."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def adapter(self, gather: Gather) -> Adapter | None:
        """Its LoRA adapters, if they are all that trains."""
        return None

    def with_adapter(self, gather: Gather, adapter: Adapter) -> Gather:
        """Gives those adapters' values in place of its own."""
        return gather

    def plain_usage(self, prompt: Prompt, base: Base | None) -> str | None:
        """Python that asks its folder without ofax. With a `base`, the folder is an adapter."""
        return None

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No dropout and no gradients. Weights must not change inside, so work may be reused."""
        was_training = self.training
        try:
            self.eval()
            with torch.no_grad(), reliable_kernels():
                yield
        finally:
            self.train(was_training)
