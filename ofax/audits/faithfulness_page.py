"""faithfulness.html: the findings first, then the examples that show them, then every figure."""

import textwrap
from collections.abc import Mapping
from typing import Any

from ofax.audits.covering import Covering
from ofax.audits.faithfulness import NOTES, faithfulness_table
from ofax.audits.findings import Evidence
from ofax.audits.occlusion import FULL_RED, heat_map
from ofax.audits.trials import Trial
from ofax.common.images import data_url
from ofax.models.boxes import Shown
from ofax.pages import render_page
from ofax.records import Prediction
from ofax.replies import in_words
from ofax.tasks import get_task

_MAPS = 6


def _words(said: Prediction) -> str:
    return in_words(said.answer, said.explanation, said.choice)


def _likelihood(answer: str, probability: float | None) -> str:
    return f'"{answer}" is {probability or 0:.0%} likely'


def _card(trial: Trial, pictures: list[str] | None = None) -> dict[str, Any]:
    example = trial.example
    own = Shown.of(example.pictures)
    control = trial.control if isinstance(trial, Covering) else ()
    images = [own.image, *(Shown.of(each).image for each in (trial.pictures, control) if each)]
    has_boxes = not pictures or len(example.pictures) == 1
    card = {
        "id": example.id,
        "context": textwrap.shorten(example.context, 600),
        "question": get_task(example.task).reference(example.question),
        "pictures": pictures or [data_url(image, 400) for image in images],
        "boxes": own.named_boxes(example) if has_boxes else {},
        "evidence": own.placed(example, trial.said.evidence) if has_boxes else {},
        "said": _words(trial.said),
        "change": trial.change,
        "then": _words(trial.then),
    }
    if isinstance(trial, Covering):
        card["then"] = _likelihood(trial.said.answer, trial.then.confidence)
        card["control"] = _likelihood(trial.said.answer, trial.control_probability)
    return card


def faithfulness_page(result: Mapping[str, Any], evidence: Mapping[str, Evidence]) -> str:
    telling = {
        task: {
            test: [_card(trial) | {"sound": sound} for trial, sound in trials]
            for test, trials in own.telling.items()
        }
        for task, own in evidence.items()
    }
    maps = {
        task: [_card(t, [heat_map(t.example, m) for m in pair]) for t, *pair in own.maps[:_MAPS]]
        for task, own in evidence.items()
    }
    return render_page(
        "faithfulness",
        title="Do the explanations follow what the answers follow?",
        result=result,
        telling=telling,
        maps=maps,
        full_red=FULL_RED,
        tables=[faithfulness_table(result["tasks"])],
        notes=NOTES,
    )
