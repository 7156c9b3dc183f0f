"""OFA's Transformer layers. Attribute names are those of the published checkpoints.

Shapes: B examples, L positions, D width, H heads, E = D / H.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ofax.common.hardware import autocast_dtype
from ofax.models.ofa.attention import attend
from ofax.models.ofa.block import Block
from ofax.models.ofa.cpu.kernels import Linear, cast_all, dropout, on_plain_cpu
from ofax.models.ofa.positions import score_scale

KeysValues = tuple[Tensor, Tensor]


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.scale = heads, score_scale(width, heads)
        self.c_attn = nn.Parameter(torch.ones(heads))
        self.k_proj, self.v_proj = Linear(width, width), Linear(width, width)
        self.q_proj, self.out_proj = Linear(width, width), Linear(width, width)

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, L, D] to [B, H, L, E]

    def keys_values(self, x: Tensor) -> KeysValues:
        return self._split(self.k_proj(x)), self._split(self.v_proj(x))

    def forward(
        self, x: Tensor, seen: KeysValues | Tensor, bias: Tensor, attention_mask: Tensor | None
    ) -> Tensor:
        q = self._split(self.q_proj(x))
        if isinstance(seen, Tensor):
            assert attention_mask is not None
            heads = self._attend_to_states(q * self.scale, seen, bias, attention_mask)
        else:
            heads = attend(q, *seen, bias, attention_mask, self.scale)
        heads = heads.transpose(1, 2)
        return self.out_proj((heads * self.c_attn[:, None]).flatten(2))

    def cache_of(self, states: Tensor) -> KeysValues | Tensor:
        """The encoder's states, in the form in which the decoder attends to them.

        The choice must not depend on the batch: ZeRO needs gradients in one order on all ranks.
        """
        return states if on_plain_cpu(states) else self.keys_values(states)

    def _attend_to_states(
        self, q: Tensor, states: Tensor, bias: Tensor, attention_mask: Tensor
    ) -> Tensor:
        """Projects the few queries and results rather than the many states: q·(W·s) = (q·W)·s.

        That is less arithmetic while there are fewer than E queries.
        """
        keys, values = (p.weight.unflatten(0, (self.heads, -1)) for p in (self.k_proj, self.v_proj))
        key_bias, value_bias = (p.bias.view(self.heads, 1, -1) for p in (self.k_proj, self.v_proj))
        wide = torch.einsum("bhte,hed->bhtd", q, keys).flatten(1, 2)
        scores = (wide @ states.mT).unflatten(1, q.shape[1:3]) + bias + q @ key_bias.mT
        weights = scores.masked_fill_(~attention_mask[:, None, None], -torch.inf).softmax(dim=3)
        mixed = (weights.flatten(1, 2) @ states).unflatten(1, q.shape[1:3])
        return torch.einsum("bhtd,hed->bhte", mixed, values) + value_bias


class InputNorm(nn.LayerNorm):
    """Reads the residual stream, which stays in fp32 as these weights do."""


class Layer(Block):
    """What encoder and decoder layers share: the feed-forward branch, and how branches join."""

    survival: Tensor

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.dropout = self.drop_path = 0.0
        self.self_attn = Attention(width, heads)
        self.self_attn_layer_norm = InputNorm(width)
        self.final_layer_norm = InputNorm(width)
        self.fc1, self.fc2 = Linear(width, 4 * width), Linear(4 * width, width)
        self.ffn_layernorm = nn.LayerNorm(4 * width)

    def set_rates(self, dropout: float, drop_path: float) -> None:
        self.dropout, self.drop_path = dropout, drop_path
        # A number would be a constant of the compiled graph, and each layer has another.
        survival = torch.tensor(1 - drop_path, device=self.fc1.weight.device)
        self.register_buffer("survival", survival, persistent=False)

    @contextmanager
    def mixed_precision(self) -> Iterator[None]:
        """Runs the branches wholly in autocast's type, on weights that are cast all at once.

        Autocast itself would cast each weight alone, and go back to fp32 for every norm.
        """
        device = self.fc1.weight.device
        with self.cast_weights(autocast_dtype(device)), torch.autocast(device.type, enabled=False):
            yield

    @contextmanager
    def cast_weights(self, dtype: torch.dtype) -> Iterator[None]:
        """Puts copies in the place of the branches' weights. Gradients reach the originals."""
        if self.fc1.weight.dtype == dtype:
            yield
            return
        slots = [
            (module._parameters, name, weight)
            for module in self.modules()
            if not isinstance(module, InputNorm)
            for name, weight in module.named_parameters(recurse=False)
        ]
        slots.sort(key=lambda slot: -slot[2].numel())  # The matrices then start at round addresses.
        copies = cast_all([weight for _, _, weight in slots], dtype)
        try:
            for (parameters, name, _), copy in zip(slots, copies, strict=True):
                parameters[name] = copy  # type: ignore[assignment]
            yield
        finally:
            for parameters, name, weight in slots:
                parameters[name] = weight

    def branch(self, norm: InputNorm, x: Tensor) -> Tensor:
        return norm(x).to(self.fc1.weight.dtype)

    def join(self, x: Tensor, branch: Tensor) -> Tensor:
        if not self.training:
            return x + branch
        branch = dropout(branch, self.dropout)
        if on_plain_cpu(x):  # This order of random draws is the one that stored runs rely on.
            kept = functional.dropout(branch.new_ones(len(x), 1, 1), self.drop_path)
        else:  # Not `bernoulli`, which Inductor rewrites as this, with other random numbers.
            draws = torch.rand(x.shape[0], 1, 1, device=x.device)
            kept = (draws < self.survival) / self.survival
        return torch.addcmul(x, branch, kept)

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(self.fc1(self.branch(self.final_layer_norm, x)))
        return self.join(x, self.fc2(self.ffn_layernorm(hidden)))


class EncoderLayer(Layer):
    varying = ((1,), (1, 2), (1,))

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.attn_ln = nn.LayerNorm(width)

    def compute(self, x: Tensor, bias: Tensor, attention_mask: Tensor) -> Tensor:
        normed = self.branch(self.self_attn_layer_norm, x)
        attended = self.self_attn(normed, self.self_attn.keys_values(normed), bias, attention_mask)
        return self.feed_forward(self.join(x, self.attn_ln(attended)))


@dataclass
class LayerCache:
    """What a decoder layer keeps from one generated token to the next."""

    memory: KeysValues | Tensor
    past: KeysValues | None = None

    def extend(self, new: KeysValues) -> KeysValues:
        if self.past is not None:
            new = torch.cat([self.past[0], new[0]], 2), torch.cat([self.past[1], new[1]], 2)
        self.past = new
        return new

    def keep(self, texts: Tensor, examples: Tensor | None, states: Tensor) -> None:
        """Drops the others. `states` are the encoder's for `examples`, which layers may share."""
        self.past = self.past and (self.past[0][texts], self.past[1][texts])
        if examples is not None and not isinstance(self.memory, Tensor):
            self.memory = self.memory[0][examples], self.memory[1][examples]
        elif examples is not None:
            self.memory = states


class DecoderLayer(Layer):
    varying = ((1,), (1,), (1, 2), (1, 2), (1,))

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.self_attn_ln = nn.LayerNorm(width)
        self.encoder_attn = Attention(width, heads)
        self.encoder_attn_layer_norm = InputNorm(width)
        self.cross_attn_ln = nn.LayerNorm(width)

    def compute(
        self,
        y: Tensor,
        memory: Tensor | LayerCache,
        bias: Tensor,
        cross_bias: Tensor,
        attention_mask: Tensor,
    ) -> Tensor:
        cache = memory
        if isinstance(cache, Tensor):
            cache = LayerCache(self.encoder_attn.cache_of(cache))
        normed = self.branch(self.self_attn_layer_norm, y)
        # Padding is on the right, so the causal bias already hides it from every real position.
        past = cache.extend(self.self_attn.keys_values(normed))
        y = self.join(y, self.self_attn_ln(self.self_attn(normed, past, bias, None)))
        normed = self.branch(self.encoder_attn_layer_norm, y)
        if (texts := len(y) // len(attention_mask)) == 1:
            attended = self.encoder_attn(normed, cache.memory, cross_bias, attention_mask)
        else:  # An example's texts attend to its encoding as one longer row of queries.
            queries = normed.unflatten(0, (-1, texts)).flatten(1, 2)
            cross_bias = cross_bias.repeat(1, texts, 1)
            attended = self.encoder_attn(queries, cache.memory, cross_bias, attention_mask)
            attended = attended.view_as(normed)
        return self.feed_forward(self.join(y, self.cross_attn_ln(attended)))
