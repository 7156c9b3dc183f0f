"""Tests of whether explanations depend on what answers depend on.

They are necessary conditions: a model that fails them is unfaithful, and one that passes may
still be. docs/audits.md says what each can show. All draws follow the seed and the examples' ids,
so two models are tested on the same altered pictures.
"""

import dataclasses
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ofax.audits import occlusion
from ofax.common.console import progress
from ofax.common.files import write_json, write_text
from ofax.common.images import decode_image, encode_image
from ofax.errors import OfaxError
from ofax.evaluation.bootstrap import SAMPLES, estimate, interval, resample
from ofax.evaluation.metrics import Array, Statistic, mean
from ofax.evaluation.tables import Table, with_interval
from ofax.pages import render_page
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
}
NOTES = [
    "Figures are percentages, or correlations x 100, with 95% intervals from resampling pictures.",
    "These are necessary conditions for faithful explanations, not proof of them.",
]


def _standard(example: Example) -> Example:
    """Noise and covering must mean the same at any size of picture, so large ones are reduced."""
    image = decode_image(example.image)
    canvas = example.canvas or image.size
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    return dataclasses.replace(example, image=encode_image(image), canvas=canvas)


def _noisy(example: Example, level: int, seed: int) -> bytes:
    pixels = np.asarray(decode_image(example.image))
    noise = np.random.default_rng([seed, zlib.crc32(example.id.encode())]).normal(
        0, level, pixels.shape
    )
    return encode_image(Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)))


def _changes(before: Sequence[Prediction], after: Sequence[Prediction], part: str) -> Array:
    def words(prediction: Prediction) -> list[str]:
        return getattr(prediction, part).lower().rstrip(".").split()

    return np.array([words(a) != words(b) for a, b in zip(before, after, strict=True)], float)


def _together(answers: Sequence[Array], explanations: Sequence[Array]) -> Statistic:
    """The phi coefficient within each level, pooled. Both change more as the noise grows, so one
    coefficient over all levels would be high even if they changed on unrelated examples.
    """
    a, e = np.array(answers).T, np.array(explanations).T  # [examples, levels]

    def phi(sums: Array) -> Array:
        p, q, both = np.split(sums[:, 1:] / sums[:, :1], 3, axis=1)
        return (both - p * q).sum(1) / np.sqrt((p * (1 - p)).sum(1) * (q * (1 - q)).sum(1))

    return Statistic(np.hstack([np.ones((len(a), 1)), a, e, a * e]), phi)


def _where_defined(values: Sequence[float]) -> Statistic:
    """The mean of the values that are not NaN."""
    known = ~np.isnan(values)
    return Statistic(
        np.stack([np.nan_to_num(values), known], 1), lambda sums: sums[:, 0] / sums[:, 1]
    )


def _correlation(first: occlusion.Map, second: occlusion.Map) -> float:
    from scipy.stats import spearmanr

    return float(spearmanr(first, second).statistic) if np.ptp(first) and np.ptp(second) else np.nan


def _wrong_answer(
    example: Example, said: Prediction, everyone: Sequence[Example], rng: random.Random
) -> str | None:
    """One that the same question has elsewhere, if there is one, so that it is not absurd."""
    alike = [other for other in everyone if other.question == example.question]
    for pool in (
        example.choices * (example.task != "vcr"),
        *([a for e in group for a in e.answers] for group in (alike, everyone)),
    ):
        if wrong := sorted(set(pool) - {*example.answers, said.answer}):
            return rng.choice(wrong)
    return None


def _forced(
    predictor: Predictor, examples: Sequence[Example], said: Sequence[Prediction], seed: int
) -> Statistic:
    task = get_task(examples[0].task)
    wrong = [
        _wrong_answer(e, s, examples, random.Random(f"{seed}/{e.id}"))
        for e, s in zip(examples, said, strict=True)
    ]
    rows = [row for row, answer in enumerate(wrong) if answer and said[row].explanation]
    prompts = [dataclasses.replace(task.prompt(examples[r]), given_answer=wrong[r]) for r in rows]
    same = np.full(len(examples), np.nan)
    same[rows] = 1 - _changes(
        [said[row] for row in rows], predictor.complete(prompts), "explanation"
    )
    return _where_defined(same.tolist())


def _regions(
    predictor: Predictor, examples: Sequence[Example], said: Sequence[Prediction], count: int
) -> tuple[dict[str, Statistic], list[dict[str, str]]]:
    rows = [row for row, prediction in enumerate(said) if prediction.explanation][:count]
    maps = {
        row: occlusion.importance(predictor, examples[row], said[row])
        for row in progress("covering", iterable=rows, leave=False)
    }
    shared, chance = np.full(len(examples), np.nan), np.full(len(examples), np.nan)
    for row in rows:
        others = [
            _correlation(maps[row][0], maps[o][1])
            for o in rows
            if examples[o].image != examples[row].image
        ]
        if not np.isnan(others).all():
            shared[row], chance[row] = _correlation(*maps[row]), np.nanmean(others)
    figures = {
        "regions_shared": shared,
        "regions_by_chance": chance,
        "regions_above_chance": shared - chance,
    }
    cards = [
        {
            "task": examples[row].task,
            "id": examples[row].id,
            "question": examples[row].question,
            "said": f"{said[row].answer} because {said[row].explanation}",
            "for_answer": occlusion.heat_map(examples[row], maps[row][0]),
            "for_explanation": occlusion.heat_map(examples[row], maps[row][1]),
        }
        for row in rows[:12]
    ]
    return {name: _where_defined(values.tolist()) for name, values in figures.items()}, cards


def audit_task(
    predictor: Predictor, examples: Sequence[Example], occluded: int, seed: int
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """One task's figures, and its heat maps."""
    examples = list(map(_standard, examples))
    pictures = list(dict.fromkeys(example.image for example in examples))
    if len(pictures) < 2:
        raise OfaxError(
            f"{examples[0].task} has one picture here, and swapping needs two. Give more "
            "--examples."
        )
    swapped = dict(zip(pictures, [*pictures[1:], pictures[0]], strict=True))

    def with_pictures(label: str, picture: Callable[[Example], bytes]) -> list[Prediction]:
        chunks = progress(label, iterable=range(0, len(examples), 64), leave=False)
        altered = (
            [dataclasses.replace(e, image=picture(e)) for e in examples[at : at + 64]]
            for at in chunks
        )
        return [prediction for chunk in altered for prediction in predictor.predict(chunk)]

    def credit(predictions: Sequence[Prediction]) -> Array:
        return np.array(
            [e.answers.get(p.answer, 0.0) for e, p in zip(examples, predictions, strict=True)]
        )

    said, blank = (
        with_pictures("as they are", lambda e: e.image),
        encode_image(Image.new("RGB", (64, 64), occlusion.GREY)),
    )
    figures = {"accuracy": mean(credit(said))}
    for name, changed in (
        ("blank", with_pictures("blank", lambda _: blank)),
        ("swap", with_pictures("swapped", lambda e: swapped[e.image])),
    ):
        figures[f"{name}_accuracy_drop"] = mean(credit(said) - credit(changed))
        figures[f"{name}_explanation_changes"] = mean(_changes(said, changed, "explanation"))
    flips: dict[str, list[Array]] = {"answer": [], "explanation": []}
    for level in NOISE_LEVELS:
        changed = with_pictures(f"noise {level}", lambda e, level=level: _noisy(e, level, seed))  # type: ignore[misc]
        for part, columns in flips.items():
            columns.append(_changes(said, changed, part))
            figures[f"noise{level}_{part}_changes"] = mean(columns[-1])
    regions, cards = _regions(predictor, examples, said, occluded)
    figures |= {"noise_together": _together(*flips.values()), **regions}
    figures["forced_same_explanation"] = _forced(predictor, examples, said, seed)

    drawn = resample(
        lambda w: {k: 100 * s(w) for k, s in figures.items()}, [e.image for e in examples], SAMPLES
    )
    result = {
        name: {"value": estimate(drawn[name]), "interval": interval(drawn[name])} for name in LABELS
    }
    return {"examples": len(examples), **result}, cards


def faithfulness_table(tasks: Mapping[str, Mapping[str, Any]]) -> Table:
    rows = [
        [label, *(with_interval(*found[name].values()) for found in tasks.values())]
        for name, label in LABELS.items()
    ]
    counts = ["Examples", *(str(found["examples"]) for found in tasks.values())]
    return Table("Faithfulness", ["", *tasks], [counts, *rows], 1)


def write_results(out: Path, result: Mapping[str, Any], cards: Sequence[Mapping[str, str]]) -> None:
    write_json(out / "faithfulness.json", result)
    tables = [faithfulness_table(result["tasks"])]
    write_text(
        out / "faithfulness.html",
        render_page("faithfulness", title="Faithfulness", tables=tables, notes=NOTES, maps=cards),
    )
