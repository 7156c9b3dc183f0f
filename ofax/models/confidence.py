"""The probability of an answer, whether the model chose it or was given it.

    p(answer) = p(its tokens) x (p("because" follows) + p(the text ends))

So "no" gets no credit for "not sure", and a model that explains only half of its answers is no less
sure of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.boxes import read_reply
from ofax.models.decoding import Output, Search
from ofax.records import Prediction, Prompt
from ofax.tasks import get_task


@dataclass(frozen=True)
class Span:
    """Where an answer stands in an output's tokens."""

    answer_end: int
    because_end: int


def parse_ids(model: Backbone, prompt: Prompt, ids: Sequence[int]) -> Prediction:
    processor = model.processor
    example = prompt.example
    form = processor.box_form if model.traits.points_in(example.task) else None
    said = read_reply(
        example, processor.decode(ids), processor.reply_format.read, form, processor.box_scale
    )
    return replace(said, reply_tokens=len(ids))


def opening(model: Backbone, prompt: Prompt, answer: str | None) -> list[int]:
    """The tokens that make a model give `answer`, and go on to its reason."""
    if answer is None:
        return []
    spoken = get_task(prompt.example.task).spoken(answer)
    return model.processor.reply_ids(model.processor.reply_format.opening(spoken))


def _log_prob(output: Output, span: Span) -> float:
    answer = math.fsum(output.log_probs[: span.answer_end])
    because = math.fsum(output.log_probs[span.answer_end : span.because_end])
    return answer + float(np.logaddexp(because, output.end_log_probs[span.answer_end]))


def given_log_prob(model: Backbone, prompt: Prompt, output: Output, answer: str) -> float:
    """For an output that was made to start with the answer's `opening`."""
    spoken = get_task(prompt.example.task).spoken(answer)
    answer_end = len(model.processor.reply_ids(spoken))
    return _log_prob(output, Span(answer_end, len(opening(model, prompt, answer))))


def answer_log_probs(
    model: Backbone, batch: Batch, sets: Sequence[Sequence[str]]
) -> list[list[float]]:
    """Of each row's possible answers."""
    rows = list(zip(batch.prompts, sets, strict=True))
    forced = force(model, batch, [[opening(model, p, a) for a in answers] for p, answers in rows])
    return [
        [given_log_prob(model, prompt, *pair) for pair in zip(outputs, answers, strict=True)]
        for (prompt, answers), outputs in zip(rows, forced, strict=True)
    ]


def force(model: Backbone, batch: Batch, texts: Sequence[list[list[int]]]) -> list[list[Output]]:
    """Has the model say each of each row's texts, to learn how likely it finds them."""
    width = max(map(len, texts))
    if not width:
        return [[] for _ in texts]
    nothing = list(model.processor.end_tokens[:1])
    prefixes = [ids for own in texts for ids in own + [nothing] * (width - len(own))]
    outputs = model.generate(batch, Search(max(map(len, prefixes)), prefixes))
    return [outputs[row * width : row * width + len(own)] for row, own in enumerate(texts)]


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
    form = model.processor.reply_format
    if form.link not in whole.text.lower():
        return None
    answer_end = None
    for length in range(len(output.ids) + 1):
        start = parse_ids(model, prompt, output.ids[:length])
        if start.answer != whole.answer:
            continue
        if form.is_opening(start.text):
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
    because = processor.ids_after("yes", processor.reply_format.opening("yes"))
    texts = [[bare[row] + because] if row in bare else [] for row in range(len(batch.rows))]
    outputs = force(model, batch, texts)
    return {
        row: _log_prob(outputs[row][0], Span(len(ids), len(ids) + len(because)))
        for row, ids in bare.items()
    }
