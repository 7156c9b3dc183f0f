"""What to generate, and how each next token is picked. Every backbone picks in the same way.

Shapes: R outputs that are being generated, V vocabulary entries.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ofax.models.traits import MAX_NEW_TOKENS

_FREE = -1


@dataclass(frozen=True)
class Search:
    """A batch's examples each get the same number of outputs, and those stand together."""

    max_tokens: int = MAX_NEW_TOKENS
    prefixes: Sequence[Sequence[int]] = ()
    """For each output, tokens that it is made to start with."""
    seeds: Sequence[int] = ()
    """For each output, if they are to be sampled."""
    beams: int = 1
    floor: float = 0.0
    """No token is sampled whose probability is under this share of the likeliest one's."""

    def outputs(self, examples: int) -> int:
        return len(self.prefixes) or len(self.seeds) or examples


@dataclass
class Output:
    ids: list[int] = field(default_factory=list)
    """Up to and including the end token, which an output that was cut off lacks."""
    log_probs: list[float] = field(default_factory=list)
    """Of each of those tokens."""
    end_log_probs: list[float] = field(default_factory=list)
    """Of ending in each token's place."""

    def ended(self, ends: Sequence[int]) -> bool:
        return bool(self.ids) and self.ids[-1] in ends

    def first(self, count: int) -> "Output":
        return Output(self.ids[:count], self.log_probs[:count], self.end_log_probs[:count])

    def extend(self, steps: Sequence[Sequence[float]], ends: Sequence[int]) -> None:
        """Takes what `Picker` gave at some steps, as far as an end token."""
        for token, log_prob, end_log_prob in steps:
            if not self.ended(ends):
                self.ids.append(int(token))
                self.log_probs.append(log_prob)
                self.end_log_probs.append(end_log_prob)


class Picker:
    """Greedy or sampled, after any forced prefix. It never makes the host wait for the device."""

    def __init__(
        self, search: Search, rows: int, ends: Sequence[int], device: torch.device
    ) -> None:
        self._ends = torch.tensor(sorted(set(ends))).to(device)
        self._floor = search.floor
        prefixes = search.prefixes or [()] * rows
        width = max(map(len, prefixes))
        padded = [[*prefix, *[_FREE] * (width - len(prefix))] for prefix in prefixes]
        self._forced = torch.tensor(padded, dtype=torch.long).to(device)
        # Each output has its own random numbers, so that it does not depend on its neighbours.
        streams = map(random.Random, search.seeds)
        draws = [[stream.random() for _ in range(search.max_tokens)] for stream in streams]
        self._draws = torch.tensor(draws, dtype=torch.float64).to(device) if draws else None

    def keep(self, rows: Tensor) -> None:
        self._forced = self._forced[rows]
        self._draws = None if self._draws is None else self._draws[rows]

    def __call__(self, logits: Tensor, place: int, banned: Sequence[int] = ()) -> Tensor:
        """[R, V] to [R, 3]: the token, its log-probability, and that of ending here.

        `banned` binds only a greedy choice. A sample follows the model, above the floor.
        """
        log_probs = logits.float().log_softmax(1)
        if self._draws is None:
            for token in banned:
                logits[:, token].fill_(-torch.inf)
            tokens = logits.argmax(1)
        else:
            shares = log_probs.exp()
            shares.masked_fill_(shares < self._floor * shares.amax(1, keepdim=True), 0)
            running = shares.cumsum(1, dtype=torch.float64)
            drawn = self._draws[:, place, None] * running[:, -1:]
            tokens = torch.searchsorted(running, drawn, right=True)[:, 0]
            tokens = tokens.clamp(max=logits.shape[1] - 1)
        if place < self._forced.shape[1]:
            tokens = torch.where(self._forced[:, place] == _FREE, tokens, self._forced[:, place])
        chosen = log_probs.gather(1, tokens[:, None])[:, 0]
        return torch.stack([tokens.float(), chosen, self.ending(log_probs)], 1)

    def ending(self, log_probs: Tensor) -> Tensor:
        return log_probs[:, self._ends].logsumexp(1)

    def only_allowed(self, log_probs: Tensor, place: int) -> Tensor:
        """For beams, each output's standing together: rules out all but a forced token."""
        if place >= self._forced.shape[1]:
            return log_probs
        forced = self._forced[:, place, None].repeat_interleave(
            len(log_probs) // len(self._forced), 0
        )
        tokens = torch.arange(log_probs.shape[1], device=forced.device)
        return log_probs.masked_fill((forced != _FREE) & (tokens != forced), -torch.inf)
