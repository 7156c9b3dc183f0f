"""Decoding for a model that gives its reason first: "REASON, so the answer is ANSWER".

The model writes its reason freely. An answer's probability is then that of its tokens and of the
end of the text, after that very reason.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.confidence import force, parse_ids
from ofax.models.decoding import Output, Search
from ofax.records import Prediction, Prompt, Target
from ofax.tasks import get_task

_ANSWER_TOKENS = 48
"""What an answer may take beyond the limit, after a reason that has used it up."""


@dataclass(frozen=True)
class Reasoned:
    lead: list[int]
    """The reply's tokens, as far as "the answer is"."""
    said: Prediction
    log_prob: float
    """Of the answer that the model then gave."""


def reason(model: Backbone, batch: Batch, search: Search) -> list[Reasoned]:
    """A reply that comes to no answer is asked for one, so a reason never passes for the answer."""
    prompts = batch.prompts
    given = [_lead_of(model, prompt.given_reason) for prompt in prompts]
    longest = max([search.max_tokens, *(len(lead) + _ANSWER_TOKENS for lead in given if lead)])
    outputs = model.generate(batch, dataclasses.replace(search, prefixes=given, max_tokens=longest))
    ends = model.processor.end_tokens
    cut = [not output.ended(ends) for output in outputs]
    leads = [_own_lead(model, output) for output in outputs]
    unanswered = {
        row: _concluded(model, outputs[row]) for row, lead in enumerate(leads) if not lead
    }
    if unanswered:
        prefixes = [unanswered.get(row, ends[:1]) for row in range(len(prompts))]
        again = model.generate(batch, Search(max(map(len, prefixes)) + _ANSWER_TOKENS, prefixes))
        for row, lead in unanswered.items():
            leads[row] = lead
            outputs[row] = again[row].first(len(lead) + _ANSWER_TOKENS)
    return [
        Reasoned(
            lead,
            dataclasses.replace(parse_ids(model, prompt, output.ids), cut=was_cut),
            _log_prob(model, output, len(lead)),
        )
        for prompt, output, lead, was_cut in zip(prompts, outputs, leads, cut, strict=True)
    ]


def _lead_of(model: Backbone, given_reason: str | None) -> list[int]:
    processor = model.processor
    return processor.reply_ids(processor.reply_format.opening(given_reason)) if given_reason else []


def _own_lead(model: Backbone, output: Output) -> list[int]:
    """Empty if the output never comes to its answer."""
    processor = model.processor
    if processor.reply_format.link not in processor.decode(output.ids).lower():
        return []

    def is_lead(length: int) -> bool:
        return processor.reply_format.is_opening(processor.decode(output.ids[:length]))

    length = next(filter(is_lead, range(len(output.ids), 0, -1)), 0)
    while length > 1 and is_lead(length - 1):  # A space, or the end token.
        length -= 1
    return output.ids[:length]


def _concluded(model: Backbone, output: Output) -> list[int]:
    processor = model.processor
    ids = output.ids[:-1] if output.ended(processor.end_tokens) else output.ids
    if not processor.decode(ids):
        return processor.reply_ids(processor.reply_format.opening(""))
    conclusion = processor.ids_after("it", processor.reply_format.opening("it"))
    room = min(model.max_positions - len(conclusion) - _ANSWER_TOKENS - 2, len(ids))
    return ids[: int(room)] + conclusion


def _log_prob(model: Backbone, output: Output, start: int) -> float:
    if output.ended(model.processor.end_tokens):
        return math.fsum(output.log_probs[start:-1]) + output.end_log_probs[-1]
    return math.fsum(output.log_probs[start:])


def answer_log_probs(
    model: Backbone, batch: Batch, reasoned: Sequence[Reasoned], sets: Sequence[Sequence[str]]
) -> list[list[float]]:
    """Of each row's possible answers, after its reason."""
    end = model.processor.end_tokens[0]
    texts = [
        [[*own.lead, *_answer_ids(model, prompt, answer), end] for answer in answers]
        for prompt, own, answers in zip(batch.prompts, reasoned, sets, strict=True)
    ]
    return [
        [_log_prob(model, output, len(own.lead)) for output in outputs]
        for own, outputs in zip(reasoned, force(model, batch, texts), strict=True)
    ]


def _answer_ids(model: Backbone, prompt: Prompt, answer: str) -> list[int]:
    form = model.processor.reply_format
    spoken = get_task(prompt.example.task).spoken(answer)
    return model.processor.ids_after(form.opening(""), form.write(Target(spoken, "")))


def with_answer(model: Backbone, prompt: Prompt, own: Reasoned, answer: str) -> Prediction:
    """The model's own reason, followed by `answer`."""
    ids = [*own.lead, *_answer_ids(model, prompt, answer), model.processor.end_tokens[0]]
    return dataclasses.replace(parse_ids(model, prompt, ids), answer=answer, cut=own.said.cut)
