"""A batch's answers, their explanations and their confidence, for any backbone."""

import dataclasses
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ofax.errors import OfaxError
from ofax.models import reasoning
from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.batching import Batching
from ofax.models.calibration import OPEN, RANKED, open_confidence, softmax
from ofax.models.confidence import answer_log_probs, log_probs, opening, parse_ids
from ofax.models.decoding import Output, Search
from ofax.models.options import Decoding
from ofax.models.traits import Traits
from ofax.records import Prediction, Prompt
from ofax.tasks import get_task

_MOST_ROTATED = 16
_OF_A_REASON = ("explanation", "text", "cut", "evidence", "broken_boxes", "reply_tokens")
_SAMPLING_FLOOR = 0.01
"""Label smoothing spreads a tenth of each token's probability over the whole vocabulary."""


def check_answerable(model: Backbone, prompt: Prompt, decoding: Decoding) -> None:
    """Refuses what would fail in a batch, so that a job can name the row before it starts."""
    example = prompt.example
    if example.typed:  # A dataset's overlong row is cut with a warning, as in training.
        model.processor.check_length(prompt)
    if decoding.rotate_choices and len(example.choices) > _MOST_ROTATED:
        raise OfaxError(
            f"It has {len(example.choices)} choices, and --rotate-choices takes up to "
            f"{_MOST_ROTATED}. Leave that out."
        )
    if not model.traits.reply_format.answer_leads:
        _check_reason_leading(prompt, decoding)
        return
    forced = [prompt.given_answer] if prompt.given_answer else []
    if decoding.rank_answers and not forced:
        forced = _candidates(prompt)
    longest = max((len(opening(model, prompt, answer)) for answer in forced), default=0)
    if longest > model.traits.max_new_tokens:
        raise OfaxError(
            f"An answer takes {longest:,} tokens, which is over the limit of "
            f"{model.traits.max_new_tokens}. Raise --max-new-tokens."
        )


def _check_reason_leading(prompt: Prompt, decoding: Decoding) -> None:
    if prompt.given_answer and prompt.example.typed:
        raise OfaxError(
            "This model gives its reason before its answer, so it cannot explain an answer that it "
            "is given. Leave that out. --rank-answers shows how likely it finds each choice."
        )
    if decoding.ask_why:
        raise OfaxError("This model gives its reason first, so leave out --ask-why.")


def outputs_per_row(prompt: Prompt, decoding: Decoding) -> int:
    """How many texts the model holds at once for this prompt, which decides what it costs."""
    if not decoding.rank_answers:
        return decoding.beams
    return max(decoding.beams, len(_candidates(prompt)))


def _candidates(prompt: Prompt) -> list[str]:
    return list(dict.fromkeys(get_task(prompt.example.task).candidates(prompt.example)))


class _Reply(NamedTuple):
    said: Prediction
    log_prob: float
    """Of its answer."""
    ranked: Mapping[str, float]


def answer_batch(model: Backbone, batch: Batch, decoding: Decoding) -> list[Prediction]:
    """In the order of the batch's prompts. Call it under `model.inference()`."""
    prompts = batch.prompts
    seeds = [_seed(prompt, decoding.seed or 0) for prompt in prompts] if decoding.sample else []
    search = Search(model.traits.max_new_tokens, (), seeds, decoding.beams, _SAMPLING_FLOOR)
    reply = _answer_leading if model.traits.reply_format.answer_leads else _reason_leading
    said = []
    for row, (prediction, log_prob, ranked) in enumerate(reply(model, batch, search, decoding)):
        prompt = prompts[row]
        confidence = open_confidence(log_prob, _temperatures(model.traits, prompt))
        prediction = dataclasses.replace(
            prediction,
            confidence=ranked.get(prediction.answer, confidence),
            probabilities=ranked or None,
            choice=get_task(prompt.example.task).choice(prompt.example, prediction.answer),
            context_cut=batch.encoded[row].context_cut,
            prompt_tokens=len(batch.encoded[row].source),
        )
        said.append(prediction)
    return _ask_why(model, batch, prompts, said, search) if decoding.ask_why else said


def _forced_answer(prompt: Prompt, ranked: Mapping[str, float]) -> str | None:
    return prompt.given_answer or max(ranked, key=ranked.__getitem__, default=None)


def _answer_leading(
    model: Backbone, batch: Batch, search: Search, decoding: Decoding
) -> list[_Reply]:
    prompts = batch.prompts
    ranked = [prompt.probabilities or {} for prompt in prompts]
    if decoding.rank_answers and not all(ranked):
        ranked = [known or new for known, new in zip(ranked, _rank(model, batch), strict=True)]
    forced = list(map(_forced_answer, prompts, ranked))
    prefixes = [_start_of_reply(model, *pair) for pair in zip(prompts, forced, strict=True)]
    outputs = model.generate(batch, dataclasses.replace(search, prefixes=prefixes))
    replies = []
    for row, log_prob in enumerate(log_probs(model, batch, outputs, forced)):
        said = parse_output(model, prompts[row], outputs[row])
        said = dataclasses.replace(said, answer=forced[row] or said.answer)
        replies.append(_Reply(said, log_prob, ranked[row]))
    return replies


def _start_of_reply(model: Backbone, prompt: Prompt, answer: str | None) -> list[int]:
    """Where a model was taught no reasons, the answer that it ranked first is all that it says."""
    if answer is None or prompt.given_answer or prompt.example.task not in model.traits.bare_tasks:
        return opening(model, prompt, answer)
    spoken = get_task(prompt.example.task).spoken(answer)
    return [*model.processor.reply_ids(spoken), model.processor.end_tokens[0]]


def _reason_leading(
    model: Backbone, batch: Batch, search: Search, decoding: Decoding
) -> list[_Reply]:
    """Labelling gives an answer here, to learn how likely the model's own reason makes it."""
    reasoned = reasoning.reason(model, batch, search)
    candidates = [_candidates(p) if decoding.rank_answers else [] for p in batch.prompts]
    sets = [
        own or ([prompt.given_answer] if prompt.given_answer else [])
        for prompt, own in zip(batch.prompts, candidates, strict=True)
    ]
    scored = reasoning.answer_log_probs(model, batch, reasoned, sets)
    replies = []
    for row, (prompt, own) in enumerate(zip(batch.prompts, reasoned, strict=True)):
        scores = dict(zip(sets[row], scored[row], strict=True))
        ranked = prompt.probabilities or (_shares(model, prompt, scores) if candidates[row] else {})
        answer = _forced_answer(prompt, ranked)
        if answer is None:
            replies.append(_Reply(own.said, own.log_prob, ranked))
        else:
            said = reasoning.with_answer(model, prompt, own, answer)
            replies.append(_Reply(said, scores.get(answer, -math.inf), ranked))
    return replies


def _shares(model: Backbone, prompt: Prompt, scores: Mapping[str, float]) -> dict[str, float]:
    if not scores:
        return {}
    temperature = _temperatures(model.traits, prompt).get(RANKED, 1)
    return dict(zip(scores, softmax(list(scores.values()), temperature), strict=True))


def _temperatures(traits: Traits, prompt: Prompt) -> Mapping[str, float]:
    """They were fitted under the model's own instruction."""
    own = prompt.own_instruction
    same = own is None or traits.inputs.instruction or traits.is_its_own(own, prompt.example.task)
    return traits.temperatures if same else {}


def uncalibrated(traits: Traits, prompts: Sequence[Prompt], decoding: Decoding) -> list[str]:
    """Which kinds of answer, open or ranked, would here come with their raw probability."""
    kinds = set()
    for prompt in prompts:
        kind = RANKED if decoding.rank_answers and _candidates(prompt) else OPEN
        if kind not in _temperatures(traits, prompt):
            kinds.add(kind)
    return sorted(kinds)


def parse_output(model: Backbone, prompt: Prompt, output: Output) -> Prediction:
    cut = not output.ended(model.processor.end_tokens)
    return dataclasses.replace(parse_ids(model, prompt, output.ids), cut=cut)


def ranked_in_rotation(
    model: Backbone, prompts: Sequence[Prompt], batching: Batching, size: int
) -> list[Prompt]:
    """With each choice's mean probability over the places in which it can stand."""
    rotations = list(map(_rotations, prompts))
    every = [turned for own in rotations for turned in own]
    rankings = iter(batching.map(lambda batch: _rank(model, batch), every, size))
    ranked = []
    for prompt, own in zip(prompts, rotations, strict=True):
        task = get_task(prompt.example.task)
        answers = task.candidates(prompt.example)
        means = dict.fromkeys(answers, 0.0)
        for order, turned in zip(_rotated_orders(prompt), own, strict=True):
            originals = [answers[place] for place in order]
            meant = dict(zip(task.candidates(turned.example), originals, strict=True))
            for answer, probability in next(rankings).items():
                means[meant[answer]] += probability / len(own)
        ranked.append(dataclasses.replace(prompt, probabilities=means) if own else prompt)
    return ranked


def _rotated_orders(prompt: Prompt) -> list[list[int]]:
    """In the nth, each choice that may move stands n places earlier. None without choices."""
    example = prompt.example
    task = get_task(example.task)
    turns = max(map(len, task.movable(example)), default=0) or bool(example.choices)

    def rotated(turn: int) -> list[int]:
        return task.order_of_choices(example, lambda place, count: (place + turn) % count)

    return list(map(rotated, range(turns)))


def _rotations(prompt: Prompt) -> list[Prompt]:
    task = get_task(prompt.example.task)
    turned = (task.prompt(task.reordered(prompt.example, o)) for o in _rotated_orders(prompt))
    return [dataclasses.replace(each, own_instruction=prompt.own_instruction) for each in turned]


def _rank(model: Backbone, batch: Batch) -> list[dict[str, float]]:
    """Each possible answer's probability. Empty for an open question."""
    prompts = batch.prompts
    sets = list(map(_candidates, prompts))
    if model.traits.reply_format.answer_leads:
        scored = answer_log_probs(model, batch, sets)
    else:
        reasoned = reasoning.reason(model, batch, Search(model.traits.max_new_tokens))
        scored = reasoning.answer_log_probs(model, batch, reasoned, sets)
    return [
        _shares(model, prompt, dict(zip(answers, scores, strict=True)))
        for prompt, answers, scores in zip(prompts, sets, scored, strict=True)
    ]


def bare_log_probs(model: Backbone, batch: Batch) -> list[list[float]]:
    """Of each row's given answer, and then of its other possible ones, with no reason before."""
    sets = [list(dict.fromkeys([p.given_answer or "", *_candidates(p)])) for p in batch.prompts]
    form = model.traits.reply_format
    if form.answer_leads:
        return answer_log_probs(model, batch, sets)
    unreasoned = reasoning.Reasoned(model.processor.reply_ids(form.opening("")), Prediction(""), 0)
    return reasoning.answer_log_probs(model, batch, [unreasoned] * len(sets), sets)


def _ask_why(
    model: Backbone, batch: Batch, prompts: Sequence[Prompt], said: list[Prediction], search: Search
) -> list[Prediction]:
    """Goes on from each answer that came without a reason. The answers stay as they are."""
    form = model.traits.reply_format
    bare = [bool(s.text) and not s.cut and form.link not in s.text.lower() for s in said]
    if not any(bare):
        return said
    processor = model.processor
    prefixes = [
        processor.reply_ids(form.opening(s.text.rstrip("."))) if again else processor.end_tokens[:1]
        for s, again in zip(said, bare, strict=True)
    ]
    outputs = model.generate(batch, dataclasses.replace(search, prefixes=prefixes))
    whole = (parse_output(model, *pair) for pair in zip(prompts, outputs, strict=True))
    return [
        dataclasses.replace(s, **{name: getattr(w, name) for name in _OF_A_REASON}) if again else s
        for s, w, again in zip(said, whole, bare, strict=True)
    ]


def _seed(prompt: Prompt, seed: int) -> int:
    """A question gets the same sample wherever it stands, and another than other questions."""
    example = prompt.example
    asked = f"{seed}/{prompt.text}/{example.context}".encode()
    digest = hashlib.sha256(asked + b"".join(example.pictures)).digest()
    return int.from_bytes(digest[:8])
