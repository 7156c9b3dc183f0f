"""A batch's answers, their explanations and their confidence, for any backbone.

An answer's probability runs through the token that ends it, which is "because" or the end of the
text. So "no" gets no credit for "not sure".
"""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ofax.errors import OfaxError
from ofax.models.base import Backbone, Batch
from ofax.models.batching import Batching
from ofax.models.calibration import RANKED, open_confidence, softmax
from ofax.models.decoding import Output, Search
from ofax.models.options import Decoding
from ofax.records import Prediction, Prompt
from ofax.tasks import get_task

_MOST_ROTATED = 16
_SAMPLING_FLOOR = 0.01
"""Label smoothing spreads a tenth of each token's probability over the whole vocabulary."""


def check_answerable(model: Backbone, prompt: Prompt, decoding: Decoding) -> None:
    """Refuses what would fail in a batch, so that a job can name the row before it starts."""
    example = prompt.example
    if decoding.rotate_choices and len(example.choices) > _MOST_ROTATED:
        raise OfaxError(
            f"It has {len(example.choices)} choices, and --rotate-choices takes up to "
            f"{_MOST_ROTATED}. Leave that out."
        )
    forced = [prompt.given_answer] if prompt.given_answer else []
    if decoding.rank_answers and not forced:
        forced = list(get_task(example.task).candidates(example))
    longest = max((len(_opening(model, prompt, answer)) for answer in forced), default=0)
    if longest > model.max_new_tokens:
        raise OfaxError(
            f"An answer takes {longest:,} tokens, which is over the limit of "
            f"{model.max_new_tokens}. Raise --max-new-tokens."
        )


def answer_batch(model: Backbone, batch: Batch, decoding: Decoding) -> list[Prediction]:
    """In the order of the batch's prompts. Call it under `model.inference()`."""
    prompts = batch.prompts
    ranked = [prompt.probabilities or {} for prompt in prompts]
    if decoding.rank_answers and not all(ranked):
        ranked = [known or new for known, new in zip(ranked, _rank(model, batch), strict=True)]
    answers = [
        prompt.given_answer or max(found, key=found.__getitem__, default=None)
        for prompt, found in zip(prompts, ranked, strict=True)
    ]
    prefixes = [_opening(model, *pair) for pair in zip(prompts, answers, strict=True)]
    seeds = [_seed(prompt, decoding.seed or 0) for prompt in prompts] if decoding.sample else []
    search = Search(model.max_new_tokens, prefixes, seeds, decoding.beams, _SAMPLING_FLOOR)
    said = []
    for prompt, output, answer, found in zip(
        prompts, model.generate(batch, search), answers, ranked, strict=True
    ):
        prediction = parse_output(model, prompt, output)
        if answer is None:
            answer, log_prob = prediction.answer, _own_log_prob(model, prompt, output, prediction)
        else:
            log_prob = _given_log_prob(model, prompt, output, answer)
        prediction = dataclasses.replace(
            prediction,
            answer=answer,
            confidence=found.get(answer, open_confidence(log_prob, _temperatures(model, prompt))),
            probabilities=found or None,
            choice=get_task(prompt.example.task).choice(prompt.example, answer),
        )
        said.append(prediction)
    return _ask_why(model, batch, prompts, said, search) if decoding.ask_why else said


def _temperatures(model: Backbone, prompt: Prompt) -> Mapping[str, float]:
    """They were fitted under the model's own instruction."""
    same = prompt.own_instruction in (None, model.processor.instruction)
    return model.temperatures if same else {}


def parse_output(model: Backbone, prompt: Prompt, output: Output) -> Prediction:
    cut = not output.ended(model.processor.end_tokens)
    return dataclasses.replace(_parse(model, prompt, output.ids), cut=cut)


def _parse(model: Backbone, prompt: Prompt, ids: Sequence[int]) -> Prediction:
    example, processor = prompt.example, model.processor
    return get_task(example.task).parse(
        example.id, processor.decode(ids), whole_word=processor.whole_word_because
    )


def _opening(model: Backbone, prompt: Prompt, answer: str | None) -> list[int]:
    if answer is None:
        return []
    return model.processor.reply_ids(f"{get_task(prompt.example.task).spoken(answer)} because")


def _own_log_prob(model: Backbone, prompt: Prompt, output: Output, said: Prediction) -> float:
    """Of the tokens that the model said, up to the one that ended its answer."""
    for length in range(1, len(output.ids)) if "because" in said.text.lower() else ():
        start = _parse(model, prompt, output.ids[:length])
        if start.answer == said.answer and start.text.lower().endswith("because"):
            return math.fsum(output.log_probs[:length])
    return math.fsum(output.log_probs)


def _given_log_prob(model: Backbone, prompt: Prompt, output: Output, answer: str) -> float:
    """Of a forced answer, followed by either of its endings."""
    length = len(model.processor.reply_ids(get_task(prompt.example.task).spoken(answer)))
    because = math.fsum(output.log_probs[length : len(_opening(model, prompt, answer))])
    ending = float(np.logaddexp(because, output.end_log_probs[length]))
    return math.fsum(output.log_probs[:length]) + ending


def ranked_in_rotation(model: Backbone, prompt: Prompt, batching: Batching) -> Prompt:
    """With each choice's mean probability over the places in which it can stand."""
    example, task = prompt.example, get_task(prompt.example.task)
    if not (count := len(example.choices)):
        return prompt
    orders = [[(place + turn) % count for place in range(count)] for turn in range(count)]
    rotated = [
        dataclasses.replace(
            task.prompt(task.reordered(example, order)), own_instruction=prompt.own_instruction
        )
        for order in orders
    ]
    answers = task.candidates(example)
    means = dict.fromkeys(answers, 0.0)
    rankings = batching.map(lambda batch: _rank(model, batch), rotated, 4)
    for turned, order, ranking in zip(rotated, orders, rankings, strict=True):
        meant = dict(zip(task.candidates(turned.example), order, strict=True))
        for answer, probability in ranking.items():
            means[answers[meant[answer]]] += probability / count
    return dataclasses.replace(prompt, probabilities=means)


def _rank(model: Backbone, batch: Batch) -> list[dict[str, float]]:
    """Each possible answer's probability. Empty for an open question."""
    prompts = batch.prompts
    sets = [list(dict.fromkeys(get_task(p.example.task).candidates(p.example))) for p in prompts]
    if not (width := max(map(len, sets))):
        return [{} for _ in prompts]
    prefixes = [
        _opening(model, prompt, answer)
        for prompt, answers in zip(prompts, sets, strict=True)
        for answer in [*answers, *[None] * (width - len(answers))]
    ]
    outputs = model.generate(batch, Search(max(map(len, prefixes)), prefixes))
    ranked = []
    for row, (prompt, answers) in enumerate(zip(prompts, sets, strict=True)):
        own = zip(outputs[row * width :], answers, strict=False)
        log_probs = [_given_log_prob(model, prompt, *pair) for pair in own]
        shares = softmax(log_probs, _temperatures(model, prompt).get(RANKED, 1)) if answers else []
        ranked.append(dict(zip(answers, shares, strict=True)))
    return ranked


def _ask_why(
    model: Backbone, batch: Batch, prompts: Sequence[Prompt], said: list[Prediction], search: Search
) -> list[Prediction]:
    """Goes on from each answer that came without a reason. The answers stay as they are."""
    bare = [bool(s.text) and not s.cut and "because" not in s.text.lower() for s in said]
    if not any(bare):
        return said
    processor = model.processor
    prefixes = [
        processor.reply_ids(f"{s.text.rstrip('.')} because") if again else processor.end_tokens[:1]
        for s, again in zip(said, bare, strict=True)
    ]
    outputs = model.generate(batch, dataclasses.replace(search, prefixes=prefixes))
    whole = (parse_output(model, *pair) for pair in zip(prompts, outputs, strict=True))
    return [
        dataclasses.replace(s, explanation=w.explanation, text=w.text, cut=w.cut) if again else s
        for s, w, again in zip(said, whole, bare, strict=True)
    ]


def _seed(prompt: Prompt, seed: int) -> int:
    """A question gets the same sample wherever it stands, and another than other questions."""
    digest = hashlib.sha256(f"{seed}/{prompt.text}/".encode() + prompt.example.image).digest()
    return int.from_bytes(digest[:8])
