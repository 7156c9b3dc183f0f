"""Draws a study's items from an evaluation, and writes its folder."""

import io
import random
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from ofax.common.console import log
from ofax.common.files import atomic_folder
from ofax.errors import OfaxError
from ofax.evaluation.rows import Row, by_task
from ofax.models.boxes import Shown
from ofax.records import Example, mentions
from ofax.study import database
from ofax.study.protocol import Item, blinded
from ofax.tasks import get_task
from ofax.tasks.sameness import same_answer

_SIDE = 1200
_YES_NO = ("yes", "no")
_ENTAILMENT = {
    "entailment": "It is true",
    "neutral": "It may or may not be true",
    "contradiction": "It is false",
}
_USABLE = "with a right answer and two explanations that differ"


def _unlike(explanation: str, rivals: Iterable[str]) -> list[str]:
    return [text for text in rivals if blinded(text) not in ("", blinded(explanation))]


def sample(
    rows: Sequence[Row], others: Mapping[tuple[str, str], Row] | None, size: int, seed: int
) -> list[Row]:
    """For each task, `size` rows that were answered correctly, and alike if by two models."""

    def usable(row: Row) -> bool:
        other = row if others is None else others.get((row.task, row.id))
        if not (
            other
            and other.said.answer == row.said.answer
            and row.credit
            and row.example.explanations
        ):
            return False
        rivals = row.example.explanations if others is None else [other.said.explanation]
        return bool(blinded(row.said.explanation) and _unlike(row.said.explanation, rivals))

    chosen = []
    for task, own in by_task(rows).items():
        pool = list(filter(usable, own))
        if len(pool) < size:
            log.warning(f"{task} has only {len(pool)} rows {_USABLE}.")
        chosen += random.Random(f"{seed}/{task}").sample(pool, min(size, len(pool)))
    if not chosen:
        remedy = (
            "A model that repeats the references word for word, as the demo's does, needs another "
            "to stand --against."
            if others is None
            else "Both models must give that answer, on the same split, and explain it differently."
        )
        raise OfaxError(f"There is no row {_USABLE}, so there is nothing to rate. {remedy}")
    return chosen


def _options(
    example: Example, row: Row, answers: Sequence[str], rng: random.Random
) -> tuple[list[str], int]:
    """The answers to offer, and which of them the model gave."""
    if example.task == "esnlive":
        return list(_ENTAILMENT.values()), list(_ENTAILMENT).index(row.said.answer)
    if example.task == "vcr":
        choices = list(map(get_task("vcr").reference, example.choices))
        return choices, int(row.said.answer.removeprefix("answer"))
    task = get_task(example.task)

    def wrong(pool: Iterable[str]) -> list[str]:
        return [a for a in pool if not task.credit(a, example, row.told_apart)]

    # As the dataset spells it, which for a user's own task may differ in letter case.
    accepted = (a for a in example.answers if same_answer(row.said.answer, a, example.choices))
    right = next(accepted, example.best_answer)
    if example.choices:
        options = [c for c in example.choices if c == right or wrong([c])]
    else:
        others = wrong(_YES_NO if right in _YES_NO and wrong(_YES_NO) else answers)
        options = [right, *rng.sample(others, min(2, len(others)))]
        rng.shuffle(options)
    return options, options.index(right)


def _picture(example: Example, texts: Iterable[str]) -> tuple[bytes, dict[str, list[int]]]:
    """The picture for the form, and the boxes that `texts` name."""
    example = replace(example, boxes={**example.other_boxes, **example.boxes})
    shown = Shown.of(example.pictures) if example.pictures else None
    image = shown.image if shown else Image.new("RGB", (600, 8), "white")
    boxes = shown.named_boxes(example) if shown else {}
    spelt = {name.lower(): name for name in boxes}  # The form shows explanations in lower case.
    named = [spelt[name] for name in mentions(spelt).findall(" ".join(texts).lower())]
    buffer = io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(buffer, "JPEG", quality=88)
    return buffer.getvalue(), {name: boxes[name] for name in named}


def build(
    out: Path,
    rows: Sequence[Row],
    others: Sequence[Row] | None,
    examples: Iterable[Example],
    *,
    names: Mapping[str, str],
    size: int,
    raters: int,
    seed: int,
) -> list[Item]:
    if out.is_file() or any(out.glob("*")):
        raise OfaxError(f"{out} is not empty, and may hold ratings. Choose another --out.")
    theirs = None if others is None else {(row.task, row.id): row for row in others}
    chosen = {(row.task, row.id): row for row in sample(rows, theirs, size, seed)}
    answers = {
        task: sorted({a for row in own for a in row.example.answers if a})
        for task, own in by_task(rows).items()
    }
    items = {}
    with atomic_folder(out.resolve()) as folder:
        (folder / "images").mkdir()
        for example in (e for e in examples if (e.task, e.id) in chosen):
            key = (example.task, example.id)
            row = chosen[key]
            rng = random.Random(f"{seed}/{key}")
            options, right = _options(example, row, answers[row.task], rng)
            question = get_task(row.task).reference(example.question)
            if row.task == "esnlive":
                question = f"What does the picture say about this statement? {question}"
            question = f"{example.context} {question}".strip()
            rivals = [theirs[key].said.explanation] if theirs else row.example.explanations
            explanations = {
                "model": row.said.explanation,
                "reference": rng.choice(_unlike(row.said.explanation, rivals)),
            }
            name = f"{secrets.token_hex(12)}.jpg"
            # Either side's boxes are drawn alike, so that they do not tell which side is which.
            picture, boxes = _picture(example, [question, *options, *explanations.values()])
            (folder / "images" / name).write_bytes(picture)
            items[key] = Item(
                *key,
                question,
                options,
                right,
                explanations,
                list(row.example.explanations),
                name,
                boxes,
            )
        if absent := [key[1] for key in chosen if key not in items]:
            raise OfaxError(
                f"The data lacks the row {absent[0]}. Give the --data that was evaluated."
            )
        ordered = [items[key] for key in chosen]
        database.create(
            folder / database.DATABASE,
            ordered,
            {"raters": raters, "seed": seed, "name": out.resolve().name, "names": dict(names)},
        )
    return ordered
