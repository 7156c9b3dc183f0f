"""The probability of an answer, whether the model chose it or was given it.

    p(answer) = p(its tokens) x (p("because" follows) + p(the text ends))

So "no" gets no credit for "not sure", and a model that explains only half of its answers is no less
sure of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ofax.models.base import Backbone, Batch
from ofax.models.decoding import Output, Search
from ofax.records import Prediction, Prompt
from ofax.tasks import get_task


@dataclass(frozen=True)
class Span:
    """Where an answer stands in an output's tokens."""

    answer_end: int
    because_end: int


def parse_ids(model: Backbone, prompt: Prompt, ids: Sequence[int]) -> Prediction:
    example = prompt.example
    text = model.processor.decode(ids)
    if model.processor.reason_first:
        return get_task(example.task).parse_reason_first(example.id, text)
    whole_word = model.processor.whole_word_because
    return get_task(example.task).parse(example.id, text, whole_word=whole_word)


def opening(model: Backbone, prompt: Prompt, answer: str | None) -> list[int]:
    """The tokens that make a model give `answer`, and go on to its reason."""
    if answer is None:
        return []
    spoken = get_task(prompt.example.task).spoken(answer)
    return model.processor.reply_ids(f"{spoken} because")


def _log_prob(output: Output, span: Span) -> float:
    answer = math.fsum(output.log_probs[: span.answer_end])
    because = math.fsum(output.log_probs[span.answer_end : span.because_end])
    return answer + float(np.logaddexp(because, output.end_log_probs[span.answer_end]))


def given_log_prob(model: Backbone, prompt: Prompt, output: Output, answer: str) -> float:
    """For an output that was made to start with the answer's `opening`."""
    spoken = get_task(prompt.example.task).spoken(answer)
    answer_end = len(model.processor.reply_ids(spoken))
    return _log_prob(output, Span(answer_end, len(opening(model, prompt, answer))))


def log_probs(
    model: Backbone, batch: Batch, outputs: Sequence[Output], given: Sequence[str | None]
) -> list[float]:
    """Of each row's answer: the `given` one, or else the model's own."""
    found: dict[int, float] = {}
    bare: dict[int, list[int]] = {}
    for row, (prompt, output, answer) in enumerate(zip(batch.prompts, outputs, given, strict=True)):
        if answer is not None:
            found[row] = given_log_prob(model, prompt, output, answer)
        elif span := _own_span(model, prompt, output):
            found[row] = _log_prob(output, span)
        elif output.ended(model.processor.end_tokens):
            bare[row] = output.ids[:-1]
        else:  # It was cut off within its answer, which therefore has no ending.
            found[row] = math.fsum(output.log_probs)
    if bare:
        found |= _bare_log_probs(model, batch, bare)
    return [found[row] for row in range(len(outputs))]


def _own_span(model: Backbone, prompt: Prompt, output: Output) -> Span | None:
    """None if the output has no "because"."""
    whole = parse_ids(model, prompt, output.ids)
    if "because" not in whole.text.lower():
        return None
    answer_end = None
    for length in range(len(output.ids) + 1):
        start = parse_ids(model, prompt, output.ids[:length])
        if start.answer != whole.answer:
            continue
        if start.text.lower().endswith("because"):
            # One token may hold both the answer's last letters and "because".
            return Span(length - 1 if answer_end is None else answer_end, length)
        if answer_end is None:
            answer_end = length
    return None


def _bare_log_probs(model: Backbone, batch: Batch, bare: dict[int, list[int]]) -> dict[int, float]:
    """A reply that ended after its answer does not show how likely "because" was there. One more
    pass does.
    """
    processor = model.processor
    because = processor.reply_ids("yes because")[len(processor.reply_ids("yes")) :]
    nothing = processor.end_tokens[:1]
    prefixes = [bare[row] + because if row in bare else nothing for row in range(len(batch.rows))]
    outputs = model.generate(batch, Search(max(map(len, prefixes)), prefixes))
    return {
        row: _log_prob(outputs[row], Span(len(ids), len(ids) + len(because)))
        for row, ids in bare.items()
    }
