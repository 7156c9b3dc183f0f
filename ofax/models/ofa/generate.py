"""Decoding one token at a time, from cached keys and values: greedy, sampled or by beams.

Shapes: B examples, K texts for each, V vocabulary entries. An example's texts share its encoding.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ofax.models.decoding import Output, Picker, Search
from ofax.models.ofa.config import BOS, EOS, PAD
from ofax.models.ofa.cpu.kernels import linear, on_plain_cpu
from ofax.models.ofa.layers import DecoderLayer, LayerCache
from ofax.models.ofa.network import Decoder, Memory

_TOKENS_PER_WAIT = 8
"""To see which rows have ended, the host must wait for the GPU, which then stands idle."""


class _Steps:
    """The decoder between two tokens."""

    def __init__(self, decoder: Decoder, table: nn.Embedding, memory: Memory, length: int) -> None:
        self._decoder = decoder
        self._table = table
        self._biases = decoder.biases(length, memory)
        self._states = memory.states
        self.mask = memory.attention_mask
        self.position = 0
        self._output_layer = table.weight.to(memory.states.dtype)  # Once, not for every token.
        self._layers = [layer for layer in decoder.layers if isinstance(layer, DecoderLayer)]
        self._caches = []
        for layer in self._layers:
            seen = layer.encoder_attn.cache_of(memory.states)
            if not isinstance(seen, Tensor):
                seen = seen[0].contiguous(), seen[1].contiguous()
            self._caches.append(LayerCache(seen))

    @contextmanager
    def weights_cast(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self._layers:
                stack.enter_context(layer.cast_weights(self._states.dtype))
            yield

    def read(self, tokens: Tensor) -> Tensor:
        """[B·K] to the states [B·K, D] after them."""
        biases = self._biases.at(self.position)
        self.position += 1
        states = self._decoder.run(self._table(tokens)[:, None], self._caches, biases, self.mask)
        return states[:, 0]

    def logits(self, tokens: Tensor) -> Tensor:
        return linear(self.read(tokens), self._output_layer)

    def banned(self) -> tuple[int, ...]:
        """Of the logits just given. The authors' code allows no empty text."""
        return (PAD,) if self.position > 1 else (PAD, EOS)

    def keep(self, texts: Tensor, examples: Tensor | None = None) -> None:
        if examples is not None:
            self.mask, self._states = self.mask[examples], self._states[examples]
        for cache in self._caches:
            cache.keep(texts, examples, self._states)


def generate(
    decoder: Decoder, table: nn.Embedding, memory: Memory, search: Search, start_tokens: int
) -> list[Output]:
    """The authors' evaluation forces a second <s>. It counts towards the limit on tokens, is left
    out of the result, and takes the one position at which </s> is banned.
    """
    count, device = search.outputs(len(memory.states)), memory.states.device
    places = max([search.max_tokens + 1 - start_tokens, *map(len, search.prefixes)])
    steps = _Steps(decoder, table, memory, places + start_tokens - 1)
    tokens = torch.full((count * search.beams,), BOS, device=device)
    picker = Picker(search, count, [EOS], device)
    with steps.weights_cast():
        for _ in range(start_tokens - 1):
            steps.read(tokens)
        if search.beams > 1:
            return _beams(steps, picker, tokens, places, search.beams)
        return _token_by_token(steps, picker, tokens, places)


def _token_by_token(steps: _Steps, picker: Picker, tokens: Tensor, places: int) -> list[Output]:
    """An example leaves the batch once all its outputs have ended."""
    outputs = running = [Output() for _ in range(len(tokens))]
    each, unread = len(tokens) // len(steps.mask), []
    interval = 1 if on_plain_cpu(tokens) else _TOKENS_PER_WAIT
    for place in range(places):
        unread.append(picker(steps.logits(tokens), place, steps.banned()))
        tokens = unread[-1][:, 0].long()
        if len(unread) < interval and place + 1 < places:
            continue
        for output, new in zip(running, torch.stack(unread, 1).tolist(), strict=True):
            output.extend(new, [EOS])
        unread = []
        going = sorted({row // each for row, out in enumerate(running) if not out.ended([EOS])})
        if not going:
            break
        if len(going) < len(steps.mask):
            kept = [example * each + text for example in going for text in range(each)]
            rows = torch.tensor(kept).to(tokens.device)
            running, tokens = [running[row] for row in kept], tokens[rows]
            picker.keep(rows)
            steps.keep(rows, rows[::each] // each)
    return outputs


def _beams(steps: _Steps, picker: Picker, tokens: Tensor, places: int, width: int) -> list[Output]:
    """The text with the highest log-probability per token, as in fairseq and transformers.

    A search is over once no running text is, so far, better than the best that has ended.
    """
    count = len(tokens) // width
    running = [Output() for _ in range(len(tokens))]
    best, over = [(-torch.inf, Output())] * count, [False] * count
    totals = torch.full((count, width), -torch.inf, device=tokens.device)
    totals[:, 0] = 0  # The beams start alike, so only one may spread.
    for place in range(places):
        log_probs = steps.logits(tokens).float().log_softmax(1)
        endings, size = picker.ending(log_probs).tolist(), log_probs.shape[1]
        log_probs[:, steps.banned()] = -torch.inf
        scores = totals.view(-1, 1) + picker.only_allowed(log_probs, place)
        top, indexes = scores.view(count, -1).topk(2 * width)  # At most half of them can be ends.
        own = log_probs.view(count, -1).gather(1, indexes).tolist()
        chosen: list[tuple[float, int, Output]] = []
        for search, options in enumerate(zip(top.tolist(), indexes.tolist(), own, strict=True)):
            going: list[tuple[float, int, Output]] = []
            for total, index, log_prob in zip(*options, strict=True):
                parent, token = search * width + index // size, index % size
                if len(going) == width:
                    break
                text = Output(*map(list, vars(running[parent]).values()))
                text.extend([(token, log_prob, endings[parent])], [EOS])
                if token != EOS:
                    going.append((total, parent, text))
                whole = token == EOS or place + 1 == places
                if whole and not over[search] and total / (place + 1) > best[search][0]:
                    best[search] = (total / (place + 1), text)
            over[search] |= going[0][0] / (place + 1) <= best[search][0]
            chosen += going + [(-torch.inf, *going[0][1:])] * (width - len(going))
        if all(over):
            break
        running = [text for *_, text in chosen]
        totals = torch.tensor([total for total, *_ in chosen]).to(totals)
        tokens = torch.tensor([text.ids[-1] for text in running]).to(tokens)
        steps.keep(torch.tensor([parent for _, parent, _ in chosen]).to(tokens))
    return [text for _, text in best]
