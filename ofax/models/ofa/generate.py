"""Greedy decoding, one token at a time, from cached keys and values."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from ofax.models.base import pad
from ofax.models.ofa.config import BOS, EOS, PAD
from ofax.models.ofa.cpu.kernels import linear, on_plain_cpu
from ofax.models.ofa.layers import DecoderLayer, LayerCache
from ofax.models.ofa.network import Decoder, Memory

_TOKENS_PER_WAIT = 8
"""To see which rows have ended, the host must wait for the GPU, which then stands idle."""


def greedy(
    decoder: Decoder,
    table: nn.Embedding,
    memory: Memory,
    max_tokens: int,
    start_tokens: int,
    forced_prefixes: Sequence[Sequence[int]] = (),
) -> list[list[int]]:
    """Each row's tokens, ending in </s>, which is forced after `max_tokens`. They start with
    the row's forced prefix, if it has one.

    The authors' evaluation forces a second <s>. It counts towards `max_tokens`, is left out of
    the result, and takes the one position at which </s> is banned.
    """
    biases, states, attention_mask = (
        decoder.biases(max_tokens, memory),
        memory.states,
        memory.attention_mask,
    )
    output_layer = table.weight.to(states.dtype)  # Under autocast, once and not for every token.
    outputs: list[list[int]] = [[] for _ in range(len(attention_mask))]
    forced = pad(forced_prefixes or outputs, PAD).to(attention_mask.device)
    tokens = torch.full((len(attention_mask),), BOS, device=attention_mask.device)
    unfinished, unread, interval = (
        outputs,
        [],
        1 if on_plain_cpu(attention_mask) else _TOKENS_PER_WAIT,
    )

    with ExitStack() as stack:
        caches = []
        for layer in decoder.layers:
            assert isinstance(layer, DecoderLayer)
            seen = layer.encoder_attn.cache_of(states)
            if not isinstance(seen, Tensor):
                seen = seen[0].contiguous(), seen[1].contiguous()
            caches.append(LayerCache(seen))
            stack.enter_context(layer.cast_weights(states.dtype))  # Once for all tokens, too.

        for position in range(max_tokens):
            hidden = decoder.run(
                table(tokens)[:, None], caches, biases.at(position), attention_mask
            )
            if (place := position + 1 - start_tokens) < 0:
                continue
            logits = linear(hidden[:, 0], output_layer)
            for banned in (PAD,) if position else (PAD, EOS):
                logits[:, banned].fill_(-torch.inf)
            tokens = logits.argmax(dim=1)
            if place < forced.shape[1]:
                tokens = torch.where(forced[:, place] == PAD, tokens, forced[:, place])
            unread.append(tokens)
            if len(unread) < interval and position + 1 < max_tokens:
                continue

            for row, new in zip(unfinished, torch.stack(unread, 1).tolist(), strict=True):
                row += new[: new.index(EOS) + 1] if EOS in new else new
            going, unread = [index for index, row in enumerate(unfinished) if row[-1] != EOS], []
            if not going:
                return outputs
            if len(going) < len(unfinished):
                rows, unfinished = (
                    torch.tensor(going).to(attention_mask.device),
                    [unfinished[i] for i in going],
                )
                tokens, attention_mask, forced, states = (
                    tokens[rows],
                    attention_mask[rows],
                    forced[rows],
                    states[rows],
                )
                for cache in caches:
                    cache.keep(rows, states)
    for row in unfinished:
        row.append(EOS)
    return outputs
