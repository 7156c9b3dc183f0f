"""What the trainer and the predictor need from any model.

Shapes: B examples, N real target tokens in a batch, V vocabulary entries.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ofax.common.threads import ordered_map
from ofax.models.decoding import MAX_NEW_TOKENS, Output, Search
from ofax.models.options import ModelOptions
from ofax.records import Prompt

Gather = Callable[[Tensor], Tensor]
"""Gives a parameter's whole value, which under ZeRO-3 is spread over the ranks."""


@dataclass(frozen=True)
class Encoded:
    """One prompt as token ids, and its image in whatever form the backbone wants."""

    source: list[int]
    target: list[int]
    image: Any


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    targets: Tensor
    """[N]: every example's target tokens, one example after another, with no padding."""
    rows: tuple[int, ...]
    """Which of the prompts that were batched together each example is."""
    lengths: tuple[int, ...] = ()
    """How many of the targets each has."""
    prompts: tuple[Prompt, ...] = ()

    def _map(self, move: Callable[[Tensor], Tensor]) -> Self:
        inputs = {k: move(v) if isinstance(v, Tensor) else v for k, v in self.inputs.items()}
        return dataclasses.replace(self, inputs=inputs, targets=move(self.targets))

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)


@dataclass(frozen=True)
class Adapter:
    """As PEFT stores one."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


class Processor(ABC):
    """Turns prompts into a backbone's tensors, and its token ids back into text."""

    whole_word_because = True
    end_tokens: Sequence[int]
    instruction: str | None = None
    """The model's own, in place of each task's."""

    @abstractmethod
    def describe(self) -> str:
        """The settings by which it differs from another processor of its class."""

    @abstractmethod
    def prepare_image(self, data: bytes) -> Any: ...

    @abstractmethod
    def encode(self, prompt: Prompt, image: Any) -> Encoded: ...

    @abstractmethod
    def question(self, prompt: Prompt, image_size: tuple[int, int]) -> str:
        """The text that the model reads beside the picture."""

    @abstractmethod
    def reply_ids(self, text: str) -> list[int]:
        """The tokens with which a model would start to say `text`."""

    @abstractmethod
    def collate(self, examples: Sequence[Encoded]) -> dict[str, Any]: ...

    @abstractmethod
    def decode(self, ids: Sequence[int]) -> str: ...

    def batches(self, prompts: Iterable[Prompt], size: int, threads: int = 1) -> Iterator[Batch]:
        """Batches of prompts of similar length. An image that several share is decoded once."""
        prompts = list(prompts)
        files = list(dict.fromkeys(prompt.example.image for prompt in prompts))
        decoded = ordered_map(self.prepare_image, files, threads, ahead=2 * threads)
        images = dict(zip(files, decoded, strict=True))
        encoded = [self.encode(prompt, images[prompt.example.image]) for prompt in prompts]
        # Targets play no part in the order, so scoring and plain prediction form the same batches.
        order = sorted(range(len(encoded)), key=lambda row: len(encoded[row].source))
        for start in range(0, len(order), size):
            rows = tuple(order[start : start + size])
            targets = [token for row in rows for token in encoded[row].target]
            inputs = self.collate([encoded[row] for row in rows])
            yield Batch(
                inputs,
                torch.tensor(targets, dtype=torch.long),
                rows,
                tuple(len(encoded[row].target) for row in rows),
                tuple(prompts[row] for row in rows),
            )


class Backbone(nn.Module, ABC):
    """A model with its processor. Trained weights are fp32; autocast lowers the precision."""

    kind: ClassVar[str]
    """Its name in `BACKBONES` and in a model folder's config.json."""

    ignored_options: ClassVar[tuple[str, ...]] = ()
    """Those of `ModelOptions` that mean nothing to it."""

    processor: Processor
    max_new_tokens = MAX_NEW_TOKENS
    max_positions: float = math.inf
    trained_tasks: tuple[str, ...] = ()
    temperatures: Mapping[str, float] = MappingProxyType({})
    """By kind of answer; see `ofax.models.calibration`."""
    pretrained = True
    """False if the weights began as random ones, however long they have trained since."""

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

    def hold_for_training(
        self, options: ModelOptions, precision: str, device: torch.device
    ) -> None:
        """Gives each weight the type in which a run keeps it. This follows `prepare_training`."""

    def hold_for_inference(self, precision: str) -> None:
        """Lowers for good those weights that autocast would lower in every pass."""

    def run_every_module(self) -> None:
        """Under ZeRO-3 a module's call is a collective, so no rank may skip one in training."""

    def untrained(self) -> dict[str, Tensor]:
        """The frozen weights and the buffers."""
        tensors = {id(t): (name, t) for name, t in self.state_dict(keep_vars=True).items()}
        return {name: tensor for name, tensor in tensors.values() if not tensor.requires_grad}

    def generation_bytes(self, *, half: bool) -> float | None:
        """The memory that each example of a batch needs without gradients, if that is known."""
        return None

    def flops(self, batch: Batch) -> int | None:
        """The arithmetic that training on `batch` needs, if the backbone can count it."""
        return None

    def tensors(self, gather: Gather) -> Iterator[tuple[str, Tensor]]:
        """The weights to save, one at a time, in the order of their names."""
        for name, tensor in sorted(self.distinct_tensors().items()):
            yield name, gather(tensor)

    def distinct_tensors(self) -> dict[str, Tensor]:
        """One that is tied to another comes once, under its first name."""
        first: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.state_dict(keep_vars=True).items():
            first.setdefault(id(tensor), (name, tensor))
        return dict(first.values())

    def adapter(self, gather: Gather) -> Adapter | None:
        """Its LoRA adapters, if they are all that trains."""
        return None

    def plain_usage(self, prompt: Prompt, base: str | None) -> str | None:
        """Python that asks its folder without ofax. With a `base`, the folder is an adapter."""
        return None

    @contextmanager
    def inference(self) -> Iterator[None]:
        """No dropout and no gradients. Weights must not change inside, so work may be reused."""
        was_training = self.training
        try:
            self.eval()
            with torch.no_grad():
                yield
        finally:
            self.train(was_training)


def pad(rows: Sequence[Sequence[int]], value: int, *, left: bool = False) -> Tensor:
    width = max(map(len, rows))
    filled = [[value] * (width - len(row)) for row in rows]
    joined = [[*f, *row] if left else [*row, *f] for row, f in zip(rows, filled, strict=True)]
    return torch.tensor(joined, dtype=torch.long)


def target_places(lengths: Sequence[int], width: int, starts: Sequence[int] = ()) -> Tensor:
    """Where each row's targets stand, once rows of `width` are laid end to end."""
    spans = enumerate(zip(starts or [0] * len(lengths), lengths, strict=True))
    places = [row * width + start + i for row, (start, length) in spans for i in range(length)]
    return torch.tensor(places, dtype=torch.long)
