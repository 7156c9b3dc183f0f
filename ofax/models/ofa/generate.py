"""Greedy decoding, one token at a time, from cached keys and values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ofax.models.ofa.config import BOS, EOS, PAD
from ofax.models.ofa.kernels import linear
from ofax.models.ofa.layers import DecoderLayer, LayerCache
from ofax.models.ofa.network import Decoder, Memory


def greedy(
    decoder: Decoder,
    table: nn.Embedding,
    memory: Memory,
    max_tokens: int,
    start_tokens: int,
    openings: Sequence[Sequence[int]] = (),
) -> list[list[int]]:
    """Each row's tokens, ending in </s>, which is forced after `max_tokens`. They start with
    the row's opening, if it has one.

    The authors' evaluation forces a second <s>. It counts towards `max_tokens`, is left out of
    the result, and takes the one position at which </s> is banned.
    """
    caches = []
    for layer in decoder.layers:
        assert isinstance(layer, DecoderLayer)
        seen = layer.encoder_attn.remember(memory.states)
        if not isinstance(seen, Tensor):
            seen = seen[0].contiguous(), seen[1].contiguous()
        caches.append(LayerCache(seen))
    biases = decoder.biases(max_tokens, memory)
    output = table.weight.to(biases.cross.dtype)  # Under autocast, once and not for every token.
    real = memory.real
    outputs: list[list[int]] = [[] for _ in real]
    unfinished, forced = outputs, list(openings) or [()] * len(outputs)
    tokens = torch.full((len(real),), BOS, device=real.device)

    for position in range(max_tokens):
        states = decoder.run(table(tokens)[:, None], caches, biases.at(position), real)
        if position + 1 < start_tokens:
            continue
        logits = linear(states[:, 0], output)
        logits[:, [PAD] if position else [PAD, EOS]] = -torch.inf
        tokens = logits.argmax(dim=1)
        for index, (row, opening) in enumerate(zip(unfinished, forced, strict=True)):
            if len(row) < len(opening):
                tokens[index] = opening[len(row)]
        for row, token in zip(unfinished, tokens.tolist(), strict=True):
            row.append(token)
        going = [index for index, row in enumerate(unfinished) if row[-1] != EOS]
        if not going:
            return outputs
        if len(going) < len(unfinished):
            rows = torch.tensor(going, device=real.device)
            unfinished, tokens, real = [unfinished[i] for i in going], tokens[rows], real[rows]
            forced = [forced[i] for i in going]
            for cache in caches:
                cache.keep(rows)
    for row in unfinished:
        row.append(EOS)
    return outputs
