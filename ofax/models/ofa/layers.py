"""OFA's Transformer layers. Attribute names are those of the published checkpoints.

Shapes: B examples, L positions, D width, H heads, E = D / H.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from ofax.models.ofa.attention import attend
from ofax.models.ofa.block import Block
from ofax.models.ofa.kernels import Linear, dropout, in_cpu_fp32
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
        self, x: Tensor, seen: KeysValues | Tensor, bias: Tensor, real: Tensor | None
    ) -> Tensor:
        q = self._split(self.q_proj(x))
        if isinstance(seen, Tensor):
            assert real is not None
            heads = self._attend_to_states(q * self.scale, seen, bias, real)
        else:
            heads = attend(q, *seen, bias, real, self.scale)
        heads = heads.transpose(1, 2)
        return self.out_proj((heads * self.c_attn[:, None].to(heads.dtype)).flatten(2))

    def remember(self, states: Tensor) -> KeysValues | Tensor:
        """The encoder's states, in the form in which the decoder attends to them.

        The choice must not depend on the batch: ZeRO needs gradients in one order on all ranks.
        """
        return states if in_cpu_fp32(states) else self.keys_values(states)

    def _attend_to_states(self, q: Tensor, states: Tensor, bias: Tensor, real: Tensor) -> Tensor:
        """Projects the few queries and results rather than the many states: q·(W·s) = (q·W)·s.

        That is less arithmetic while there are fewer than E queries.
        """
        keys, values = (p.weight.unflatten(0, (self.heads, -1)) for p in (self.k_proj, self.v_proj))
        key_bias, value_bias = (p.bias.view(self.heads, 1, -1) for p in (self.k_proj, self.v_proj))
        wide = torch.einsum("bhte,hed->bhtd", q, keys).flatten(1, 2)
        scores = (wide @ states.mT).unflatten(1, q.shape[1:3]) + bias + q @ key_bias.mT
        weights = scores.masked_fill_(~real[:, None, None], -torch.inf).softmax(dim=3)
        mixed = (weights.flatten(1, 2) @ states).unflatten(1, q.shape[1:3])
        return torch.einsum("bhtd,hed->bhte", mixed, values) + value_bias


class Layer(Block):
    """What encoder and decoder layers share: the feed-forward branch, and how branches join."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.dropout = self.drop_path = 0.0
        self.self_attn = Attention(width, heads)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = Linear(width, 4 * width), Linear(4 * width, width)
        self.ffn_layernorm = nn.LayerNorm(4 * width)

    def join(self, x: Tensor, branch: Tensor) -> Tensor:
        branch = dropout(branch, self.dropout if self.training else 0.0)
        if self.training and self.drop_path:
            kept = functional.dropout(branch.new_ones(len(branch), 1, 1), self.drop_path)
            return torch.addcmul(x, branch, kept)
        return x + branch

    def feed_forward(self, x: Tensor) -> Tensor:
        hidden = functional.gelu(self.fc1(self.final_layer_norm(x)))
        return self.join(x, self.fc2(self.ffn_layernorm(hidden)))


class EncoderLayer(Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.attn_ln = nn.LayerNorm(width)

    def compute(self, x: Tensor, bias: Tensor, real: Tensor) -> Tensor:
        normed = self.self_attn_layer_norm(x)
        attended = self.self_attn(normed, self.self_attn.keys_values(normed), bias, real)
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

    def keep(self, rows: Tensor) -> None:
        memory = self.memory
        self.memory = (
            memory[rows] if isinstance(memory, Tensor) else (memory[0][rows], memory[1][rows])
        )
        self.past = self.past and (self.past[0][rows], self.past[1][rows])


class DecoderLayer(Layer):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.self_attn_ln = nn.LayerNorm(width)
        self.encoder_attn = Attention(width, heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.cross_attn_ln = nn.LayerNorm(width)

    def compute(
        self, y: Tensor, memory: Tensor | LayerCache, bias: Tensor, cross_bias: Tensor, real: Tensor
    ) -> Tensor:
        cache = memory
        if isinstance(cache, Tensor):
            cache = LayerCache(self.encoder_attn.remember(cache))
        normed = self.self_attn_layer_norm(y)
        # Padding is on the right, so the causal bias already hides it from every real position.
        past = cache.extend(self.self_attn.keys_values(normed))
        y = self.join(y, self.self_attn_ln(self.self_attn(normed, past, bias, None)))
        attended = self.encoder_attn(
            self.encoder_attn_layer_norm(y), cache.memory, cross_bias, real
        )
        return self.feed_forward(self.join(y, self.cross_attn_ln(attended)))
