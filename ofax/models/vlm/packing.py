"""Rows about one picture read it once.

A row is a head, which holds its pictures, and a tail. A causal model makes the same of a head
whatever follows it. So the batch goes through the layers as one sequence, in which each head
stands once and no padding stands at all. Only attention, and a recurrent layer, see rows again.

    rows      head a | tail 1        packed    head a | tail 1 | tail 2 | head b | tail 3
              head a | tail 2
              head b | tail 3

Shapes: B rows, T their padded length, U packed tokens, G heads, H attention heads, D their size.
"""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ofax.models.batch import Encoded

FAMILIES = {"idefics3", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "internvl"}
FAMILIES |= {"llava_onevision"}
"""Each is tested against its rows apart. Another may mix tokens in ways that this cannot see."""
_WORTHWHILE = 0.8


class Group(NamedTuple):
    rows: list[int]
    head: int
    """The number of tokens that they share."""


def groups_of(examples: Sequence[Encoded], lengths: Sequence[int]) -> list[Group]:
    """A head goes on while its rows agree, as they do in a context. No tail is empty."""
    together: dict[Any, list[int]] = {}
    for row, example in enumerate(examples):
        together.setdefault(example.picture.key if example.head else row, []).append(row)
    groups = []
    for rows in together.values():
        columns = zip(*(examples[row].source for row in rows), strict=False)
        common = len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
        head = common if len(rows) > 1 else examples[rows[0]].head
        groups.append(Group(rows, min(head, *(lengths[row] - 1 for row in rows))))
    return groups


def is_worthwhile(examples: Sequence[Encoded], *, training: bool) -> bool:
    """Attention then keeps each row's keys beside the packed ones. Only if enough tokens go does
    training need no more memory than rows apart, which is what a run has tried.
    """
    lengths = [len(example.source) + len(example.target[:-1]) for example in examples]
    spared = sum(head * (len(rows) - 1) for rows, head in groups_of(examples, lengths))
    padded = len(lengths) * max(lengths)
    return spared > 0 and (not training or sum(lengths) - spared <= _WORTHWHILE * padded)


@dataclass(frozen=True)
class Packing:
    places: Tensor
    """[B, T]: where each token of each row stands when packed."""
    origins: Tensor
    """[U]: where each packed token stands among the rows, laid end to end."""
    is_real: Tensor
    """[B, T]: False for padding."""
    head_rows: Tensor
    """[G, 1]: a row that has each head."""
    head_columns: Tensor
    """[G, longest head]"""
    head_places: Tensor
    tail_columns: Tensor
    """[B, longest tail]"""
    tail_places: Tensor
    tail_mask: Tensor
    """[B, 1, longest tail, T], for a layer that is plainly causal."""
    results: Tensor
    """[U]: where each packed token stands among the heads' and then the tails' results."""
    cache: Any = None
    """Gets each layer's keys and values, in rows, if generation is to follow."""

    @classmethod
    def of(cls, groups: Sequence[Group], is_real: Tensor) -> Self:
        """On the host. The rows may be padded on either side."""
        count, width = is_real.shape
        starts, lengths = is_real.byte().argmax(1), is_real.sum(1)
        heads = torch.zeros(count, dtype=torch.long)
        places = torch.zeros(count, width, dtype=torch.long)
        origins: list[int] = []
        for rows, head in groups:
            first, start = len(origins), rows[0] * width + int(starts[rows[0]])
            origins += range(start, start + head)
            for row in rows:
                start, length, tail = int(starts[row]), int(lengths[row]), len(origins)
                origins += range(row * width + start + head, row * width + start + length)
                own = [*range(first, first + head), *range(tail, len(origins))]
                places[row, start : start + length] = torch.tensor(own)
                heads[row] = head

        head_rows = torch.tensor([rows[0] for rows, head in groups if head], dtype=torch.long)[
            :, None
        ]
        ends = (starts + lengths)[:, None]
        head_columns = starts[head_rows] + torch.arange(int(heads.max()))
        tail_columns = (starts + heads)[:, None] + torch.arange(int((lengths - heads).max()))
        counts = torch.cat(
            [
                (head_columns < (starts + heads)[head_rows]).flatten(),
                (tail_columns < ends).flatten(),
            ]
        )
        head_columns = head_columns.clamp(max=width - 1)
        tail_columns = torch.minimum(tail_columns, ends - 1)
        head_places, tail_places = places[head_rows, head_columns], places.gather(1, tail_columns)
        results = torch.empty(len(origins), dtype=torch.long)
        results[torch.cat([head_places.flatten(), tail_places.flatten()])[counts]] = (
            counts.nonzero()[:, 0]
        )
        tail_mask = (torch.arange(width) <= tail_columns[..., None]) & is_real[:, None]
        return cls(
            places=places,
            origins=torch.tensor(origins),
            is_real=is_real,
            head_rows=head_rows,
            head_columns=head_columns,
            head_places=head_places,
            tail_columns=tail_columns,
            tail_places=tail_places,
            tail_mask=tail_mask[:, None],
            results=results,
        )

    def to(self, device: torch.device, cache: Any = None) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        moved = {name: tensor.to(device, non_blocking=True) for name, tensor in tensors.items()}
        return dataclasses.replace(self, **moved, cache=cache)

    def packed(self, rows: Tensor) -> Tensor:
        """[..., B, T] to [..., 1, U]"""
        return rows.expand(*rows.shape[:-2], *self.places.shape).flatten(-2)[
            ..., None, self.origins
        ]

    def attend(
        self,
        attention: Callable[..., tuple[Tensor, None]],
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
    ) -> Tensor:
        """[1, H, U, D] to [1, U, H, D]. `mask` is [B, 1, T, T], or empty if it is just causal."""
        keys, values = _taken(key, self.places), _taken(value, self.places)
        if self.cache is not None and not getattr(module, "is_kv_shared_layer", False):
            self.cache.update(keys, values, module.layer_idx)
        head_mask, tail_mask = self._masks(mask) if mask.numel() else (None, self.tail_mask)
        parts = []
        if self.head_places.numel():
            of_heads = (_taken(each, self.head_places) for each in (query, key, value))
            parts.append(attention(module, *of_heads, head_mask)[0])
        parts.append(attention(module, _taken(query, self.tail_places), keys, values, tail_mask)[0])
        return torch.cat([part.flatten(0, 1) for part in parts]).index_select(0, self.results)[None]

    def _masks(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Gemma's picture tokens see each other both ways, and its windows slide."""
        mask = mask[:, 0].expand(len(self.places), -1, -1)
        columns = self.head_columns
        of_heads = mask[self.head_rows[..., None], columns[:, :, None], columns[:, None, :]]
        of_tails = mask.take_along_dim(self.tail_columns[..., None], 1) & self.is_real[:, None]
        return of_heads[:, None], of_tails[:, None]


def _taken(states: Tensor, places: Tensor) -> Tensor:
    """[1, H, U, D] to [rows, H, columns, D]. On a CPU, its gradient is added in a fixed order."""
    tokens = states[0].transpose(0, 1).index_select(0, places.flatten())
    return tokens.unflatten(0, places.shape).transpose(1, 2)


def packed_inputs(
    network: Any, rows: Mapping[str, Tensor], packing: Packing, device: torch.device, cache: Any
) -> dict[str, Any]:
    """What the network takes in place of `rows`, which are on the host and have their positions."""
    from transformers.masking_utils import create_masks_for_generate

    kinds = {
        name: t.to(device, non_blocking=True) for name, t in rows.items() if "token_type" in name
    }
    create_masks = getattr(network, "create_masks_for_generate", create_masks_for_generate)
    outline = torch.empty(*packing.places.shape, 0, device=device)
    masks = create_masks(network.config, outline, None, None, None, **kinds)

    def stated(mask: Tensor | None) -> Tensor:
        """Given none, transformers would make its own for the packed sequence."""
        return torch.empty(1, 1, 0, 0, dtype=torch.bool, device=device) if mask is None else mask

    inputs: dict[str, Any] = {
        name: packing.packed(rows[name]).to(device, non_blocking=True)
        for name in ("input_ids", "position_ids")
    }
    is_by_kind = isinstance(masks, dict)
    inputs["attention_mask"] = (
        {k: stated(m) for k, m in masks.items()} if is_by_kind else stated(masks)
    )
    return inputs | {"packing": packing.to(device, cache), "use_cache": False}


def unpack_for_recurrent_layers(decoder: nn.Module) -> None:
    """No mask can divide their state, so Qwen3.5's read each row whole. Its other layers share."""
    for name, module in decoder.named_modules():
        if name.endswith(".linear_attn"):
            module.register_forward_pre_hook(_into_rows, with_kwargs=True)
            module.register_forward_hook(_packed_again, with_kwargs=True)


def _into_rows(_module: nn.Module, inputs: Any, named: dict[str, Any]) -> Any:
    if (packing := named.get("packing")) is None:
        return None
    tokens = named["hidden_states"][0].index_select(0, packing.places.flatten())
    rows = {"hidden_states": tokens.unflatten(0, packing.places.shape), "cache": packing.cache}
    return inputs, named | rows | {"attention_mask": packing.is_real}


def _packed_again(_module: nn.Module, _inputs: Any, named: dict[str, Any], rows: Tensor) -> Tensor:
    packing = named.get("packing")
    return rows if packing is None else rows.flatten(0, 1).index_select(0, packing.origins)[None]
