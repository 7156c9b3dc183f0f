"""Whether an answer rests on the model's own boxes: ERASER's two tests (DeYoung et al. 2020).

A covered picture is unlike any in training, so a fall in the answer's probability proves nothing.
Each row is therefore also covered with boxes of the same shapes, where the model pointed in another
picture. Those places are the model's own, dealt out anew, so boxes that ignore the picture gain
nothing from lying where things usually do.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageStat

from ofax.audits.trials import Trial
from ofax.common.console import progress
from ofax.common.images import decode_image, encode_image, upright_size
from ofax.evaluation.guessing import question_of
from ofax.evaluation.metrics.boxes import iou
from ofax.evaluation.statistics import Array
from ofax.models.answering import bare_log_probs
from ofax.models.calibration import softmax
from ofax.predict import Predictor
from ofax.readers.fields.evidence import SHARES
from ofax.records import Example, Prediction, boxes_in, rescaled
from ofax.tasks import get_task

_FEWEST_ALIKE = 3
"""Rows with one question, for their places to be dealt out among themselves."""
_MOST_DEALT = 500
_AT_ONCE = 32
_SAME_PICTURE = 10


@dataclass(frozen=True)
class Covering(Trial):
    """`then` holds the same answer, with its probability on `pictures`."""

    control: Sequence[bytes] = ()
    control_probability: float = 0

    @property
    def gap(self) -> float:
        """How much likelier the answer is under the other boxes than under its own."""
        return self.control_probability - (self.then.confidence or 0)


def coverings(
    predictor: Predictor, trials: Sequence[Trial], seed: int
) -> tuple[list[Covering], list[Covering]]:
    """Of the rows in which it pointed: with its boxes covered, and with all but them covered."""
    pointed = [trial for trial in trials if trial.said.evidence and trial.said.answer]
    own = list(map(_in_shares, pointed))
    elsewhere = _dealt_out(pointed, own, seed)
    covered: list[Covering] = []
    kept: list[Covering] = []
    for start in progress("covering boxes", iterable=range(0, len(pointed), _AT_ONCE), leave=False):
        part = slice(start, start + _AT_ONCE)
        covered += _asked(predictor, pointed[part], own[part], elsewhere[part], keep=False)
        kept += _asked(predictor, pointed[part], own[part], elsewhere[part], keep=True)
    return covered, kept


def _in_shares(trial: Trial) -> Array:
    canvas = trial.example.canvas or upright_size(trial.example.image)
    return np.array(boxes_in(rescaled(trial.said.evidence or {}, canvas, SHARES)))


def _around(boxes: Array) -> Array:
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _moved(boxes: Array, onto: Array) -> Array:
    """To the middle of the others, as far as the picture has room."""
    own = _around(boxes)
    other = _around(onto)
    shift = (other[:2] + other[2:] - own[:2] - own[2:]) / 2
    return boxes + np.tile(shift.clip(-own[:2], 1 - own[2:]), 2)


def _dealt_out(trials: Sequence[Trial], boxes: Sequence[Array], seed: int) -> list[Array]:
    """Each place is taken once, by boxes that it overlaps as little as can be."""
    from scipy.optimize import linear_sum_assignment

    rng = np.random.default_rng(seed)
    dealt = list(boxes)
    for rows in _groups(trials):
        outlines = [_around(boxes[row]).tolist() for row in rows]
        pictures = np.array([hash(trials[row].example.image) for row in rows])
        costs = iou(outlines, outlines) + _SAME_PICTURE * (pictures[:, None] == pictures)
        for taker, giver in zip(
            *linear_sum_assignment(costs + 1e-3 * rng.random(costs.shape)), strict=True
        ):
            dealt[rows[taker]] = _moved(boxes[rows[taker]], boxes[rows[giver]])
    return dealt


def _groups(trials: Sequence[Trial]) -> list[list[int]]:
    """A box that is fixed for each question must not pass either."""
    by_question = defaultdict(list)
    for row, trial in enumerate(trials):
        by_question[question_of(trial.example)].append(row)
    groups = [own for own in by_question.values() if len(own) >= _FEWEST_ALIKE]
    groups.append([row for own in by_question.values() if len(own) < _FEWEST_ALIKE for row in own])
    parts = ((own, math.ceil(len(own) / _MOST_DEALT)) for own in groups)
    return [own[first::count] for own, count in parts for first in range(count)]


def _covered(example: Example, boxes: Array, *, keep: bool) -> Example:
    """In the picture's median colour. A patch that stood out would show where the thing was."""
    image = decode_image(example.image)
    mask = Image.new("1", image.size, keep)
    for box in boxes * np.tile(image.size, 2):
        left, top = np.floor(box[:2] + 1e-6).astype(int).tolist()
        right, bottom = np.ceil(box[2:] - 1e-6).astype(int).tolist()
        mask.paste(not keep, (left, top, right, bottom))
    image.paste(tuple(ImageStat.Stat(image).median), mask=mask)
    return dataclasses.replace(example, pictures=(encode_image(image), *example.pictures[1:]))


def _asked(
    predictor: Predictor,
    trials: Sequence[Trial],
    own: Sequence[Array],
    elsewhere: Sequence[Array],
    *,
    keep: bool,
) -> list[Covering]:
    changed = [_covered(t.example, b, keep=keep) for t, b in zip(trials, own, strict=True)]
    controls = [_covered(t.example, b, keep=keep) for t, b in zip(trials, elsewhere, strict=True)]
    answers = [trial.said.answer for trial in trials]
    probabilities = answer_probabilities(predictor, [*changed, *controls], answers * 2)
    words = "With all but its boxes covered" if keep else "With its boxes covered"
    return [
        Covering(
            trial.row,
            trial.example,
            trial.said,
            words,
            Prediction(trial.said.id, trial.said.answer, confidence=probabilities[place]),
            changed[place].pictures,
            controls[place].pictures,
            probabilities[len(trials) + place],
        )
        for place, trial in enumerate(trials)
    ]


def answer_probabilities(
    predictor: Predictor, examples: Sequence[Example], answers: Sequence[str]
) -> list[float]:
    """Without a reason before it, which would give it away. Behind an address, an answer has 1 if
    the model still gives it, and else 0.
    """
    if predictor.local is None:
        said = predictor.predict(examples)
        return [float(each.answer == answer) for each, answer in zip(said, answers, strict=True)]
    model = predictor.local.model
    prompts = [
        dataclasses.replace(predictor.prompter.stored_prompt(example), given_answer=answer)
        for example, answer in zip(examples, answers, strict=True)
    ]
    scored = predictor.local.in_batches(lambda batch: bare_log_probs(model, batch), prompts)
    is_closed = (bool(get_task(each.task).candidates(each)) for each in examples)
    return [
        softmax(log_probs, 1)[0] if closed else math.exp(log_probs[0])
        for log_probs, closed in zip(scored, is_closed, strict=True)
    ]
