"""What the trainer and the predictor need from any model.

Shapes: B examples, N real target tokens in a batch, V vocabulary entries.
"""

import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ofax.common.threads import ordered_map
from ofax.errors import OfaxError
from ofax.models.options import ModelOptions
from ofax.records import Prompt

MAX_NEW_TOKENS = 200

Gather = Callable[[Tensor], Tensor]
"""Gives a parameter's whole value, which under ZeRO-3 is spread over the ranks."""


@dataclass(frozen=True)
class Encoded:
    """One prompt as token ids, and its image in whatever form the backbone wants."""

    source: list[int]
    target: list[int]
    image: Any
    forced_prefix: Sequence[int] = ()


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Any]
    targets: Tensor
    """[N]: every example's target tokens, one example after another, with no padding."""
    rows: tuple[int, ...]
    """Which of the prompts that were batched together each example is."""
    lengths: tuple[int, ...] = ()
    """How many of the targets each has."""

    def _map(self, move: Callable[[Tensor], Tensor]) -> Self:
        inputs = {k: move(v) if isinstance(v, Tensor) else v for k, v in self.inputs.items()}
        return dataclasses.replace(self, inputs=inputs, targets=move(self.targets))

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)


class Processor(ABC):
    """Turns prompts into a backbone's tensors, and its token ids back into text."""

    whole_word_because = True

    @abstractmethod
    def describe(self) -> str:
        """The settings by which it differs from another processor of its class."""

    @abstractmethod
    def prepare_image(self, data: bytes) -> Any: ...

    @abstractmethod
    def encode(self, prompt: Prompt, image: Any) -> Encoded: ...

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
            )


class Backbone(nn.Module, ABC):
    """A model with its processor. Weights are fp32; lower precision comes from autocast."""

    kind: ClassVar[str]
    """Its name in `BACKBONES` and in a model folder's config.json."""

    ignored_options: ClassVar[tuple[str, ...]] = ()
    """Those of `ModelOptions` that mean nothing to it."""

    processor: Processor
    max_new_tokens = MAX_NEW_TOKENS
    max_positions: float = math.inf
    trained_tasks: tuple[str, ...] = ()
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

    @abstractmethod
    def blocks(self) -> list[nn.Module]:
        """Modules whose parameters ZeRO-3 must gather all at once, on entering them."""

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Logits [N, V] for `batch.targets`."""

    @abstractmethod
    def generate(self, batch: Batch, max_tokens: int = MAX_NEW_TOKENS) -> list[list[int]]:
        """Each example's greedy output, up to and including its end token."""

    @abstractmethod
    def tokens_spent(self, output: Sequence[int], forced_prefix: Sequence[int]) -> int:
        """How much of the limit an output used. One too many if its end token had to be forced."""

    def set_compiled(self, on: bool) -> None:
        """Has training go through torch.compile, or not."""
        if on:
            raise OfaxError("--compile is for OFA. Leave it out for a transformers model.")

    def generation_bytes(self, *, half: bool) -> float | None:
        """The memory that each example of a batch needs without gradients, if that is known."""
        return None

    def flops(self, batch: Batch) -> int | None:
        """The arithmetic that training on `batch` needs, if the backbone can count it."""
        return None

    def tensors(self, gather: Gather) -> Iterator[tuple[str, Tensor]]:
        """The weights to save, one at a time. One that is tied to another comes once."""
        seen = set()
        for name, tensor in self.state_dict(keep_vars=True).items():
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield name, gather(tensor)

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
