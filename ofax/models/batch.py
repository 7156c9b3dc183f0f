"""Prompts as token ids and pixels, alone and in batches, for any backbone.

Shapes: N real target tokens in a batch.
"""

import dataclasses
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ofax.records import Prompt

_LOOK_AHEAD = 32


def key_of(files: Sequence[bytes]) -> bytes:
    digests = [hashlib.sha256(data).digest() for data in files]
    return digests[0] if len(digests) == 1 else hashlib.sha256(b"".join(digests)).digest()


@dataclass(frozen=True)
class Picture:
    """A row's image files, and what a backbone's processor has made of them together."""

    data: tuple[bytes, ...]
    key: bytes
    """`key_of` the data."""
    size: tuple[int, int]
    """Of the first."""
    pixels: Mapping[str, Tensor] | None = None
    """None if they were left out to save memory. `Processor.pixels_of` makes them again."""
    layout: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    """How the processor cut it up."""
    tokens: int = 0
    """Those of a prompt that stand for it."""

    @property
    def pixel_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.pixels or {}).values())


@dataclass(frozen=True)
class Encoded:
    """One prompt as token ids, with its picture."""

    source: list[int]
    target: list[int]
    picture: Picture
    per_token: Mapping[str, list[int]] = dataclasses.field(default_factory=dict)
    """Any other input that has a value for each token of `source`."""
    context_cut: bool = False
    head: int = 0
    """How many of the first tokens hold its pictures and none of its text. 0 if that is unknown."""
    boxes: range = range(0)
    """The places in `target` of its list of boxes, and of the token that ends that list."""
    strides: Mapping[int, float] = dataclasses.field(default_factory=dict)
    """For each place in `target` that is part of a coordinate: how far the next higher token
    would move that edge, as a share of the picture's side."""

    def without_pixels(self) -> Self:
        return dataclasses.replace(self, picture=dataclasses.replace(self.picture, pixels=None))


class Row(NamedTuple):
    place: int
    """Among the prompts that were encoded together."""
    prompt: Prompt
    encoded: Encoded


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
    encoded: tuple[Encoded, ...] = ()
    weights: Tensor | None = None
    """[N]: what each target counts in the gradient. 0 is not taught. None if all count 1."""
    shares: bool = False
    """Whether rows about one picture share the work on it."""
    strides: Tensor | None = None
    """[N]: as `Encoded.strides`, divided among a row's boxes. None if no row has any."""

    def as_rows(self) -> list[Row]:
        """To be batched anew."""
        pictures = self.inputs.get("pictures") or [each.picture for each in self.encoded]
        encoded = (
            dataclasses.replace(e, picture=p) for e, p in zip(self.encoded, pictures, strict=True)
        )
        return list(map(Row, self.rows, self.prompts, encoded))

    def _map(self, move: Callable[[Tensor], Tensor]) -> Self:
        inputs = {k: move(v) if isinstance(v, Tensor) else v for k, v in self.inputs.items()}
        own = {k: move(v) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return dataclasses.replace(self, inputs=inputs, **own)  # type: ignore[arg-type]

    def to(self, device: torch.device) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)


def by_picture(rows: Sequence[Row], size: int) -> list[Row]:
    """In an order in which batches of `size` part few rows from the others about their picture.

    Pictures keep the order of their first rows. But where one would not fit the rest of a batch,
    the largest that does goes first.
    """
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        picture = row.encoded.picture
        groups.setdefault(picture.key if picture.data else row.place, []).append(row)
    waiting = deque(groups.values())
    ordered: list[Row] = []
    while waiting:
        room = size - len(ordered) % size
        chosen = 0
        if len(waiting[0]) > room < size:
            near = enumerate(map(len, itertools.islice(waiting, _LOOK_AHEAD)))
            fitting = ((count, -place) for place, count in near if count <= room)
            chosen = -max(fitting, default=(0, 0))[1]
        ordered += waiting[chosen]
        del waiting[chosen]
    return ordered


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
