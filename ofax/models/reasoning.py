"""Decoding for a model that gives its reason first: "REASON, so the answer is ANSWER".

The model writes its reason freely. An answer's probability is then that of its tokens and of the
end of the text, after that very reason.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ofax.models.base import Backbone, Batch
from ofax.models.confidence import parse_ids
from ofax.models.decoding import Output, Search
from ofax.records import SO_THE_ANSWER_IS, THE_ANSWER_IS, Prediction, Prompt
from ofax.tasks import get_task
from ofax.tasks.base import concludes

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
            outputs[row] = Output(
                *(
                    values[: len(lead) + _ANSWER_TOKENS]
                    for values in dataclasses.astuple(again[row])
                )
            )
    return [
        Reasoned(
            lead,
            dataclasses.replace(parse_ids(model, prompt, output.ids), cut=was_cut),
            _log_prob(model, output, len(lead)),
        )
        for prompt, output, lead, was_cut in zip(prompts, outputs, leads, cut, strict=True)
    ]


def _lead_of(model: Backbone, given_reason: str | None) -> list[int]:
    return model.processor.reply_ids(given_reason + SO_THE_ANSWER_IS) if given_reason else []


def _own_lead(model: Backbone, output: Output) -> list[int]:
    """Empty if the output never comes to its answer."""
    decode = model.processor.decode
    if THE_ANSWER_IS not in decode(output.ids).lower():
        return []
    lengths = (n for n in range(len(output.ids), 0, -1) if concludes(decode(output.ids[:n])))
    length = next(lengths, 0)
    while length > 1 and concludes(decode(output.ids[: length - 1])):  # A space, or the end token.
        length -= 1
    return output.ids[:length]


def _after(model: Backbone, start: str, more: str) -> list[int]:
    """The tokens of `more`, as they stand in the middle of a reply."""
    reply_ids = model.processor.reply_ids
    return reply_ids(start + more)[len(reply_ids(start)) :]


def _concluded(model: Backbone, output: Output) -> list[int]:
    ids = output.ids[:-1] if output.ended(model.processor.end_tokens) else output.ids
    if not model.processor.decode(ids):
        return model.processor.reply_ids(THE_ANSWER_IS)
    conclusion = _after(model, "it", SO_THE_ANSWER_IS)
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
    width = max(map(len, sets))
    if not width:
        return [[] for _ in sets]
    end = model.processor.end_tokens[0]
    prefixes = []
    for prompt, own, answers in zip(batch.prompts, reasoned, sets, strict=True):
        prefixes += [[*own.lead, *_answer_ids(model, prompt, answer), end] for answer in answers]
        prefixes += [[end]] * (width - len(answers))
    outputs = model.generate(batch, Search(max(map(len, prefixes)), prefixes))
    return [
        [
            _log_prob(model, output, len(own.lead))
            for output in outputs[row * width :][: len(answers)]
        ]
        for row, (own, answers) in enumerate(zip(reasoned, sets, strict=True))
    ]


def _answer_ids(model: Backbone, prompt: Prompt, answer: str) -> list[int]:
    return _after(model, THE_ANSWER_IS, f" {get_task(prompt.example.task).spoken(answer)}")


def with_answer(model: Backbone, prompt: Prompt, own: Reasoned, answer: str) -> Prediction:
    """The model's own reason, followed by `answer`."""
    text = model.processor.decode(own.lead + _answer_ids(model, prompt, answer))
    return dataclasses.replace(own.said, answer=answer, text=text)
