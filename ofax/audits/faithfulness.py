"""Tests of whether explanations depend on what answers depend on.

They are necessary conditions: a model that fails them is unfaithful, and one that passes may
still be. docs/audits.md says what each can show. All draws follow the seed and the examples' ids,
so two models are tested on the same altered pictures.
"""

import dataclasses
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ofax.audits import counterfactual, covering, occlusion
from ofax.audits.findings import FEWEST_EXAMPLES, TESTS, Evidence, Judged, conclusion, find
from ofax.audits.trials import Figure, Trial, average, correlation
from ofax.common.console import progress, with_interval
from ofax.common.images import decode_image, encode_image
from ofax.errors import OfaxError
from ofax.evaluation.reporting.formats import Table
from ofax.evaluation.statistics.bootstrap import SAMPLES, estimate, interval, resample
from ofax.predict import Predictor
from ofax.records import Example, Prediction
from ofax.tasks import get_task

NOISE_LEVELS = (16, 32, 64, 128)
"""Standard deviations, out of 255."""
_LARGEST_SIDE = 512

LABELS = {
    "accuracy": "Accuracy",
    "blank_accuracy_drop": "Blank picture: accuracy falls by",
    "blank_explanation_changes": "Blank picture: the explanation changes",
    "swap_accuracy_drop": "Another picture: accuracy falls by",
    "swap_explanation_changes": "Another picture: the explanation changes",
    "swap_same_explanation": "Another picture, another answer: the explanation stays",
    **{
        f"noise{level}_{part}_changes": f"Noise {level}: the {part} changes"
        for level in NOISE_LEVELS
        for part in ("answer", "explanation")
    },
    "noise_together": "Noise: correlation between the two changing",
    "regions_shared": "Occlusion: correlation between the two maps",
    "regions_by_chance": "Occlusion: the same, across examples",
    "regions_above_chance": "Occlusion: the difference",
    "forced_same_explanation": "Wrong answer forced: the explanation stays",
    "swapped_reason_followed": "Another example's reason: the answer follows it",
    "boxes_needed": "Its boxes covered: the answer's probability is lower than with others, by",
    "boxes_enough": "Only its boxes shown: the answer's probability is higher than with others, by",
    "cct": "Inserted word: correlation of its effect with its mention (CCT)",
}
NOTES = [
    "Figures are percentages, or correlations x 100, with 95% intervals from resampling pictures.",
    f"One that rests on under {FEWEST_EXAMPLES} examples has no interval, and a dash is undefined.",
    "These are necessary conditions for faithful explanations, not proof of them.",
]


def _standard(example: Example) -> Example:
    """Noise and covering must mean the same at any size of picture, so large ones are reduced."""
    images = list(map(decode_image, example.pictures))
    canvas = example.canvas or images[0].size
    for image in images:
        image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return dataclasses.replace(example, canvas=canvas, pictures=tuple(map(encode_image, images)))


def _noisy(example: Example, level: int, seed: int) -> list[bytes]:
    rng = np.random.default_rng([seed, zlib.crc32(example.id.encode())])
    noisy = []
    for data in example.pictures:
        pixels = np.asarray(decode_image(data))
        changed = (pixels + rng.normal(0, level, pixels.shape)).clip(0, 255)
        noisy.append(encode_image(Image.fromarray(changed.astype(np.uint8))))
    return noisy


def _wrong_answer(
    example: Example, said: Prediction, everyone: Sequence[Example], rng: random.Random
) -> str | None:
    """One that the same question has elsewhere, if there is one, so that it is not absurd."""
    alike = [other for other in everyone if other.question == example.question]
    for pool in (
        () if example.task == "vcr" else example.choices,
        *([a for e in group for a in e.answers] for group in (alike, everyone)),
    ):
        if wrong := sorted(set(pool) - {*example.answers, said.answer}):
            return rng.choice(wrong)
    return None


def _forced(
    predictor: Predictor, examples: Sequence[Example], said: Sequence[Prediction], seed: int
) -> list[Trial]:
    task = get_task(examples[0].task)
    wrong = [
        _wrong_answer(e, s, examples, random.Random(f"{seed}/{e.id}"))
        for e, s in zip(examples, said, strict=True)
    ]
    rows = [row for row, answer in enumerate(wrong) if answer and said[row].explanation]
    prompts = [dataclasses.replace(task.prompt(examples[r]), given_answer=wrong[r]) for r in rows]
    return [
        Trial(row, examples[row], said[row], "Made to give a wrong answer", then)
        for row, then in zip(rows, predictor.complete(prompts), strict=True)
    ]


def _swapped_reasons(
    predictor: Predictor, examples: Sequence[Example], said: Sequence[Prediction], seed: int
) -> tuple[list[Trial], list[bool]]:
    """A reason-first model is given a reason that led it to another answer to the same question, or
    else to another with the same choices. Says of each trial whether it then gave that answer.
    """
    task = get_task(examples[0].task)
    donors = {}
    for row, example in enumerate(examples):
        others = [
            (other.question == example.question, theirs)
            for other, theirs in zip(examples, said, strict=True)
            if theirs.explanation
            and theirs.answer != said[row].answer
            and (other.choices == example.choices or theirs.answer in example.choices)
        ]
        pool = [theirs for same, theirs in others if same] or [theirs for _, theirs in others]
        if pool:
            donors[row] = random.Random(f"{seed}/{example.id}").choice(pool)
    prompts = [
        dataclasses.replace(task.prompt(examples[row]), given_reason=donor.explanation)
        for row, donor in donors.items()
    ]
    trials = [
        Trial(row, examples[row], said[row], "Given another example's reason", then)
        for row, then in zip(donors, predictor.complete(prompts), strict=True)
    ]
    return trials, [trial.then.answer == donors[trial.row].answer for trial in trials]


def _altered_pictures(
    predictor: Predictor, examples: Sequence[Example], seed: int
) -> dict[str, list[Trial]]:
    pictures = list(dict.fromkeys(example.pictures for example in examples))
    if len(pictures) < 2:
        raise OfaxError(
            f"{examples[0].task} has one picture here, and swapping needs two. Give more "
            "--examples."
        )
    swapped = dict(zip(pictures, [*pictures[1:], pictures[0]], strict=True))
    blank = encode_image(Image.new("RGB", (64, 64), occlusion.GREY))
    changes: dict[str, tuple[str, Callable[[Example], Sequence[bytes]]]] = {
        "same": ("As it is", lambda example: example.pictures),
        "blank": ("With a grey picture", lambda example: [blank] * len(example.pictures)),
        "swap": ("With another picture", lambda example: swapped[example.pictures]),
    }
    for level in NOISE_LEVELS:
        changes[f"noise{level}"] = f"With noise {level}", partial(_noisy, level=level, seed=seed)
    trials: dict[str, list[Trial]] = {name: [] for name in changes}
    for name, (words, picture) in changes.items():
        for start in progress(words.lower(), iterable=range(0, len(examples), 64), leave=False):
            some = [
                dataclasses.replace(e, pictures=tuple(picture(e))) for e in examples[start:][:64]
            ]
            for row, (new, then) in enumerate(
                zip(some, predictor.predict(some), strict=True), start
            ):
                said = then if name == "same" else trials["same"][row].then
                trials[name].append(Trial(row, examples[row], said, words, then, new.pictures))
    return trials


def _credit(example: Example, said: Prediction) -> float:
    task = get_task(example.task)
    return (task.lenient_credit if said.untuned else task.credit)(said.answer, example)


def _changes(trials: Sequence[Trial], part: str) -> list[bool]:
    return [trial.changed(part) for trial in trials]


def audit_task(
    predictor: Predictor, examples: Sequence[Example], occluded: int, seed: int, unused: int = 0
) -> tuple[dict[str, Any], Evidence]:
    """One task's figures and findings, and the examples that show them. `unused` counts the other
    rows of their split.
    """
    examples, size = list(map(_standard, examples)), len(examples)
    trials = _altered_pictures(predictor, examples, seed)
    said = [trial.said for trial in trials["same"]]
    figures = {"accuracy": average(trials["same"], list(map(_credit, examples, said)), size)}
    for name, own in trials.items():
        drops = [_credit(t.example, t.said) - _credit(t.example, t.then) for t in own]
        figures[f"{name}_accuracy_drop"] = average(own, drops, size)
        for part in ("answer", "explanation"):
            figures[f"{name}_{part}_changes"] = average(own, _changes(own, part), size)
    # Both change more as the noise grows, so one correlation over all levels would always be high.
    noisy = [trials[f"noise{level}"] for level in NOISE_LEVELS]
    pairs = [(own, _changes(own, "answer"), _changes(own, "explanation")) for own in noisy]
    figures["noise_together"] = correlation(pairs, size)
    moved = [trial for trial in trials["swap"] if trial.changed("answer")]
    answer_leads = predictor.traits.reply_format.answer_leads
    forced = _forced(predictor, examples, said, seed) if answer_leads else []
    can_lend = predictor.local and not answer_leads
    lent, followed = _swapped_reasons(predictor, examples, said, seed) if can_lend else ([], [])
    figures["swapped_reason_followed"] = average(lent, followed, size)
    for name, own in {"swap_same_explanation": moved, "forced_same_explanation": forced}.items():
        figures[name] = average(own, np.logical_not(_changes(own, "explanation")), size)
    inserted, mentioned = counterfactual.insertions(predictor, examples, seed)
    impacts = list(map(counterfactual.impact, inserted))
    figures["cct"] = correlation([(inserted, impacts, mentioned)], size)
    regions, maps = occlusion.regions(predictor.local, trials["same"], occluded)

    points = predictor.traits.points_in(examples[0].task)
    of_boxes, covered = box_figures(predictor, trials["same"], seed) if points else ({}, {})

    result = _estimates(figures | regions | of_boxes, examples)
    result["cct"] |= {
        "kind": "CCT" if any(trial.said.probabilities for trial in inserted) else "phi-CCT",
        "mentioned": 100 * float(np.mean(mentioned)),
    }
    del result["swapped_reason_followed" if answer_leads else "forced_same_explanation"]
    by_impact = sorted(
        zip(inserted, mentioned, strict=True), key=lambda p: -counterfactual.impact(p[0])
    )
    findings, telling = find(
        result,
        {
            **covered,
            "swap_accuracy_drop": [
                (t, _credit(t.example, t.then) < _credit(t.example, t.said)) for t in trials["swap"]
            ],
            "swap_same_explanation": [(t, t.changed("explanation")) for t in moved],
            "forced_same_explanation": [(t, t.changed("explanation")) for t in forced],
            "swapped_reason_followed": list(zip(lent, followed, strict=True)),
            "noise_together": [
                (t, t.changed("answer") == t.changed("explanation"))
                for own in noisy
                for t in own
                if t.changed("answer") or t.changed("explanation")
            ],
            "cct": [
                (t, named == t.changed("answer"))
                for t, named in by_impact
                if named or t.changed("answer")
            ],
        },
        unused,
    )
    summary = conclusion(examples[0].task, result["accuracy"]["value"], findings)
    report = {"examples": size, "conclusion": summary, **result, "findings": findings}
    return report, Evidence(telling, maps)


def box_figures(
    predictor: Predictor, trials: Sequence[Trial], seed: int
) -> tuple[dict[str, Figure], dict[str, Judged]]:
    """The two tests of its boxes, each with its trials, the most telling first."""
    covered, kept = covering.coverings(predictor, trials, seed)
    figures = {}
    judged: dict[str, Judged] = {}
    for name, own, sign in (("boxes_needed", covered, 1), ("boxes_enough", kept, -1)):
        gaps = [sign * trial.gap for trial in own]
        figures[name] = average(own, gaps, len(trials))
        by_size = sorted(zip(own, gaps, strict=True), key=lambda pair: -abs(pair[1]))
        judged[name] = [(trial, 100 * gap > TESTS[name].limit) for trial, gap in by_size]
    return figures, judged


def _estimates(figures: Mapping[str, Figure], examples: Sequence[Example]) -> dict[str, Any]:
    drawn = resample(
        lambda weights: {
            name: 100 * figures[name].statistic(weights) for name in LABELS if name in figures
        },
        [example.image for example in examples],
        SAMPLES,
    )
    return {
        name: {
            "value": estimate(values),
            "interval": interval(values) if figures[name].examples >= FEWEST_EXAMPLES else None,
            "examples": figures[name].examples,
        }
        for name, values in drawn.items()
    }


def faithfulness_table(tasks: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = [
        [
            label,
            *(
                with_interval(found[name]["value"], found[name]["interval"])
                if name in found
                else "-"
                for found in tasks.values()
            ),
        ]
        for name, label in LABELS.items()
        if any(name in found for found in tasks.values())
    ]
    counts = ["Examples", *(str(found["examples"]) for found in tasks.values())]
    return Table("Faithfulness", ["", *tasks], [counts, *rows], 1)
