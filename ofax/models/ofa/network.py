"""OFA's encoder and decoder. Attribute names are those of the published checkpoints.

Shapes: B examples, P patches, S source tokens, L = P + S, T target tokens, D width, H heads.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ofax.models.ofa import positions
from ofax.models.ofa.attention import aligned
from ofax.models.ofa.config import MAX_GRID, MAX_POSITIONS, PAD, OfaConfig
from ofax.models.ofa.cpu.kernels import Linear, dropout
from ofax.models.ofa.layers import DecoderLayer, EncoderLayer, LayerCache
from ofax.models.ofa.resnet import Trunk


class Memory(NamedTuple):
    """What the decoder sees of the encoder. A tuple, because ZeRO-3 looks inside no other class."""

    states: Tensor  # [B, L, D]
    attention_mask: Tensor  # [B, L], False where padded
    positions: Tensor  # [L, D]


class Stack(nn.Module):
    """The tables and norms that encoder and decoder both have."""

    def __init__(self, config: OfaConfig, layers: int) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.dropout = 0.0
        self.layernorm_embedding, self.layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.embed_positions = nn.Embedding(MAX_POSITIONS + 2, width)
        self.embed_image_positions = nn.Embedding(MAX_GRID**2 + 1, width)
        self.pos_ln, self.image_pos_ln = nn.LayerNorm(width), nn.LayerNorm(width)
        self.token_rel_pos_table_list = nn.ModuleList(
            positions.TextBias(config.heads) for _ in range(layers)
        )
        self.image_rel_pos_table_list = nn.ModuleList(
            positions.ImageBias(config.heads) for _ in range(layers)
        )

    def drop(self, x: Tensor) -> Tensor:
        return dropout(x, self.dropout if self.training else 0.0)

    def text_positions(self, length: int, device: torch.device) -> Tensor:
        return self.pos_ln(self.embed_positions(torch.arange(length, device=device)))


class Encoder(Stack):
    def __init__(self, config: OfaConfig) -> None:
        super().__init__(config, config.encoder_layers)
        width, self.grid = config.width, config.grid
        self.learnt_grid = min(config.learnt_grid or config.grid, config.grid)
        self.embed_tokens = nn.Embedding(config.vocabulary, width)
        self.type_embedding = nn.Embedding(2, width)
        self.embed_images = Trunk(config.trunk_blocks, config.trunk_width)
        self.image_proj = Linear(16 * config.trunk_width, width)
        self.patch_layernorm_embedding = nn.LayerNorm(width)
        self.pos_q_linear, self.pos_k_linear = Linear(width, width), Linear(width, width)
        self.layers = nn.ModuleList(
            EncoderLayer(width, config.heads) for _ in range(config.encoder_layers)
        )

    def patches(self, pixels: Tensor) -> Tensor:
        """Normalised images [B, 3, R, R] to [B, P, D]."""
        return self.image_proj(self.embed_images(pixels))

    def patch_positions(self, device: torch.device) -> Tensor:
        """[P, D]"""
        vectors = self.embed_image_positions(positions.patch_ids(self.learnt_grid, device))
        if self.learnt_grid < self.grid:
            square = vectors.T.unflatten(1, (self.learnt_grid, -1))[None]
            stretched = nn.functional.interpolate(square, self.grid, mode="bilinear")
            vectors = stretched[0].flatten(1).T
        return self.image_pos_ln(vectors)

    def forward(self, patches: Tensor, source: Tensor) -> Memory:
        count, device = patches.shape[1], source.device
        length = min(aligned(count + source.shape[1], source) - count, MAX_POSITIONS)
        source = nn.functional.pad(source, (0, length - source.shape[1]), value=PAD)
        text_type, image_type = self.type_embedding(torch.arange(2, device=device))
        patches = self.patch_layernorm_embedding(patches + image_type)
        tokens = self.layernorm_embedding(self.embed_tokens(source) + text_type)
        x = self.drop(torch.cat([patches, tokens], dim=1))
        attention_mask = nn.functional.pad(source != PAD, (count, 0), value=True)

        places = torch.cat([self.patch_positions(device), self.text_positions(length, device)])
        absolute = positions.absolute_bias(
            self.pos_q_linear(places), self.pos_k_linear(places), self.heads
        )
        tables = (self.image_rel_pos_table_list, self.token_rel_pos_table_list)
        for layer, image, text in zip(self.layers, *tables, strict=True):
            x = layer(
                x, positions.encoder_bias(absolute, image(self.grid), text(length)), attention_mask
            )
        return Memory(self.layer_norm(x).to(absolute.dtype), attention_mask, places)


@dataclass(frozen=True)
class DecoderBiases:
    causal: list[Tensor]  # [H, T, T] for each layer
    cross: Tensor  # [H, T, L]

    def at(self, position: int) -> "DecoderBiases":
        """The rows for one new token."""
        row = slice(position, position + 1)
        causal = [bias[:, row, : position + 1] for bias in self.causal]
        return DecoderBiases(causal, self.cross[:, row])


class Decoder(Stack):
    def __init__(self, config: OfaConfig) -> None:
        super().__init__(config, config.decoder_layers)
        width = config.width
        self.self_pos_q_linear = Linear(width, width)
        self.self_pos_k_linear = Linear(width, width)
        self.cross_pos_q_linear = Linear(width, width)
        self.cross_pos_k_linear = Linear(width, width)
        self.code_layernorm_embedding = nn.LayerNorm(width)
        self.layers = nn.ModuleList(
            DecoderLayer(width, config.heads) for _ in range(config.decoder_layers)
        )
        # These serve only image generation. They are kept so that checkpoints come back whole.
        self.embed_image_positions.requires_grad_(False)
        self.image_pos_ln.requires_grad_(False)
        self.image_rel_pos_table_list.requires_grad_(False)
        self.code_layernorm_embedding.requires_grad_(False)

    def biases(self, length: int, memory: Memory) -> DecoderBiases:
        places = self.text_positions(length, memory.attention_mask.device)
        absolute = positions.absolute_bias(
            self.self_pos_q_linear(places), self.self_pos_k_linear(places), self.heads
        )
        absolute = absolute + torch.full_like(absolute[0], -torch.inf).triu(1)
        cross = positions.absolute_bias(
            self.cross_pos_q_linear(places), self.cross_pos_k_linear(memory.positions), self.heads
        )
        tables = self.token_rel_pos_table_list
        causal = [(absolute + table(length)).to(absolute.dtype) for table in tables]
        return DecoderBiases(causal, cross)

    def forward(self, embedded: Tensor, memory: Memory) -> Tensor:
        """Embedded tokens [B, T, D] to final states [B, T, D]."""
        length = embedded.shape[1]
        padded = nn.functional.pad(embedded, (0, 0, 0, aligned(length, embedded) - length))
        biases = self.biases(padded.shape[1], memory)
        states = self.run(padded, [memory.states] * len(self.layers), biases, memory.attention_mask)
        return states[:, :length]

    def run(
        self,
        embedded: Tensor,
        memories: Sequence[Tensor | LayerCache],
        biases: DecoderBiases,
        attention_mask: Tensor,
    ) -> Tensor:
        y = self.drop(self.layernorm_embedding(embedded))
        for layer, memory, bias in zip(self.layers, memories, biases.causal, strict=True):
            y = layer(y, memory, bias, biases.cross, attention_mask)
        return self.layer_norm(y)
