"""Where validation ends a run. Each rule reads only the log of validations, so a resumed run comes
to the same end.

A model first learns the replies' wording, then sits on a plateau, and only then starts to use the
picture. So patience alone would stop too soon.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.settings.choosing import FEWEST_VAL_ROWS
from trainer.settings.config import TrainConfig
from trainer.validation import common_measure, is_better

Validation = Mapping[str, Any]

_SCORE_GAIN, _LOSS_GAIN = 0.1, 0.01
"""The least that counts as improving."""
_PATIENT_SHARE = 1 / 3
"""Of the steps so far. A slow learner is given longer."""


def looks_allowed_for(config: TrainConfig, number: int) -> int:
    """At a run's nth validation, whose model may be kept, and may end the run.

    Dividing a risk of 2.5% by this keeps its sum over forty validations under 5%.
    """
    planned = math.ceil(config.max_steps / (config.eval_every or config.max_steps))
    return max(min(planned, 3 * number), number)


def last_step(config: TrainConfig, results: Sequence[Validation], lengthened_at: int = 0) -> int:
    """The cap, until a validation finds the task learnt. Then only the decay is left."""
    if not config.stop_when_learnt:
        return config.max_steps
    decay = config.decay_steps or 0
    best = None
    merit, loss, improved_at = -math.inf, math.inf, lengthened_at
    for count, result in enumerate(results, 1):
        step, own_loss = result["step"], math.inf if result["loss"] is None else result["loss"]
        own_merit = result[common_measure(results[:count])]
        if own_merit >= merit + _SCORE_GAIN or own_loss <= loss - _LOSS_GAIN:
            merit, loss, improved_at = (
                max(merit, own_merit),
                min(loss, own_loss),
                max(step, improved_at),
            )
        best = result if best is None or is_better(result, best) else best
        has_stalled = step - improved_at >= max(2 * decay, _PATIENT_SHARE * step)
        if has_stalled and _has_learnt(best):
            return min(step + decay, config.max_steps)
    return config.max_steps


def _has_learnt(result: Validation) -> bool:
    return all(_answers(task) and _points(task) for task in result["tasks"].values())


def _answers(task: Mapping[str, Any]) -> bool:
    """On few rows even a model without a mistake cannot be shown to beat guessing."""
    return not task.get("guess") or task["guess"]["ahead"] or task["accuracy"] == 100


def _points(task: Mapping[str, Any]) -> bool:
    """Boxes have a plateau of their own. Too few rows to judge them by do not hold a run up."""
    pointing = task.get("boxes", {}).get("pointing")
    return not pointing or pointing["ahead"] or task["boxes"]["true_boxes"] < FEWEST_VAL_ROWS


def out_of_patience(
    config: TrainConfig, results: Sequence[Validation], lengthened_at: int = 0
) -> bool:
    if not config.patience or not results:
        return False
    best = 0
    for index, result in enumerate(results):
        best = index if is_better(result, results[best]) else best
    return sum(result["step"] > lengthened_at for result in results[best + 1 :]) >= config.patience
