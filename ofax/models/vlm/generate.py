"""transformers' own generation, with our way of picking tokens and of noting their probability."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ofax.models.decoding import Output, Picker, Search
from ofax.models.vlm.kv_cache import copy_to_reorder, new_cache
from ofax.models.vlm.processor import ChatProcessor


def _generate(network: Any, **settings: Any) -> Any:
    """Without the model's own generation config, whose penalties would change probabilities."""
    own, network.generation_config = network.generation_config, type(network.generation_config)()
    try:
        return network.generate(**settings, do_sample=False, use_cache=True)
    finally:
        network.generation_config = own


class PromptsRead:
    """A batch's prompts, read once but for their last token, for any number of replies."""

    def __init__(self, network: Any, cache: Any, tokens: Mapping[str, Tensor]) -> None:
        self._network, self._cache, self._tokens = network, cache, tokens
        self._offsets = getattr(network.base_model, "rope_deltas", None)  # Qwen-VL's positions.

    def inputs(self, replies: int, beams: int = 1) -> dict[str, Any]:
        """To go on from, with each prompt repeated for its replies."""
        ids = self._tokens["input_ids"]
        cache = self._cache if torch.is_grad_enabled() else copy_to_reorder(self._cache)
        cache.reorder_cache(
            torch.arange(len(ids), device=ids.device).repeat_interleave(replies * beams)
        )
        if self._offsets is not None:
            self._network.base_model.rope_deltas = self._offsets.repeat_interleave(replies, 0)
        return {
            "cache": cache,
            **{k: v.repeat_interleave(replies, 0) for k, v in self._tokens.items()},
        }


def but_last(tokens: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor[:, :-1] for name, tensor in tokens.items()}


def read_prompts(
    network: Any, processor: ChatProcessor, tokens: Mapping[str, Tensor], image: Mapping[str, Any]
) -> PromptsRead:
    options = {"max_new_tokens": 1, "pad_token_id": processor.padding, "cache": new_cache(network)}
    result = _generate(
        network, **but_last(tokens), **image, **options, return_dict_in_generate=True
    )
    return PromptsRead(network, result.cache, tokens)


def generate(
    network: Any, processor: ChatProcessor, inputs: Mapping[str, Any], search: Search
) -> list[Output]:
    (count, start), ends = inputs["input_ids"].shape, processor.end_tokens
    picker = Picker(search, count, ends, inputs["input_ids"].device)
    notes = _BeamNotes(picker, start, search.beams, ends) if search.beams > 1 else _Notes(picker)
    ids = _generate(
        network,
        **inputs,
        num_beams=search.beams,
        max_new_tokens=search.max_tokens,
        eos_token_id=list(ends),
        pad_token_id=processor.padding,
        logits_processor=[notes],
    )
    outputs = [Output() for _ in range(count)]
    # A sample is cut after a picture's placeholder, which no model could read back as text.
    names = ("image_token_id", "video_token_id") if search.seeds else ()
    stops = [*ends, *(getattr(network.config, name, -1) for name in names)]
    for output, steps in zip(outputs, notes.steps(ids[:, start:]), strict=True):
        output.extend(steps, stops)
    return outputs


class _Notes:
    """Picks each token, and leaves transformers no other choice."""

    def __init__(self, picker: Picker) -> None:
        self._picker = picker
        self._picked: list[Tensor] = []

    def __call__(self, _ids: Tensor, logits: Tensor) -> Tensor:
        self._picked.append(self._picker(logits, len(self._picked)))
        tokens = self._picked[-1][:, :1].long()
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)

    def steps(self, _ids: Tensor) -> list[list[Sequence[float]]]:
        return torch.stack(self._picked, 1).tolist()


class _BeamNotes:
    """Leaves the choice to transformers, and notes the figures of every token that it may take."""

    def __init__(self, picker: Picker, start: int, beams: int, ends: Sequence[int]) -> None:
        self._picker, self._start, self._beams, self._ends = picker, start, beams, ends
        self._figures: dict[tuple[int, ...], tuple[int, float, float]] = {}

    def __call__(self, ids: Tensor, log_probs: Tensor) -> Tensor:
        allowed = self._picker.only_allowed(log_probs, ids.shape[1] - self._start)
        top = allowed.topk(min((1 + len(self._ends)) * self._beams, allowed.shape[1]))
        columns = (ids[:, self._start :], top.indices, top.values, self._picker.ending(log_probs))
        for row, (text, tokens, values, ending) in enumerate(
            zip(*(column.tolist() for column in columns), strict=True)
        ):
            for token, value in zip(tokens, values, strict=True):
                self._figures[row // self._beams, *text, token] = (token, value, ending)
        return allowed

    def steps(self, ids: Tensor) -> list[list[Sequence[float]]]:
        found: list[list[Sequence[float]]] = []
        for row, text in enumerate(ids.tolist()):
            length = next((n for n, token in enumerate(text, 1) if token in self._ends), len(text))
            found.append([self._figures[row, *text[:n]] for n in range(1, length + 1)])
        return found
