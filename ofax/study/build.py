"""Draws a study's items from an evaluation, and writes its folder."""

import io
import random
import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from PIL import ImageDraw

from ofax.common.console import log
from ofax.common.files import atomic_folder
from ofax.common.images import decode_image
from ofax.errors import OfaxError
from ofax.evaluation.predictions import Row
from ofax.evaluation.score import by_task
from ofax.models.boxes import scaled_boxes
from ofax.records import Example, mentions
from ofax.study import database, mturk
from ofax.study.protocol import Item
from ofax.tasks import get_task

_SIDE = 900
_YES_NO = ("yes", "no")
_ENTAILMENT = {
    "entailment": "It is true",
    "neutral": "It may or may not be true",
    "contradiction": "It is false",
}


def sample(
    rows: Sequence[Row], others: Mapping[tuple[str, str], Row] | None, size: int, seed: int
) -> list[Row]:
    """For each task, `size` rows that were answered correctly, and alike if by two models."""

    def usable(row: Row) -> bool:
        other = row if others is None else others.get((row.task, row.id))
        agrees = other and other.answer == row.answer and other.explanation
        return bool(agrees and row.credit and row.explanation and row.references)

    chosen = []
    for task, own in by_task(rows).items():
        pool = list(filter(usable, own))
        if len(pool) < size:
            log.warning(f"{task} has only {len(pool)} rows with a right answer and an explanation.")
        chosen += random.Random(f"{seed}/{task}").sample(pool, min(size, len(pool)))
    if not chosen:
        raise OfaxError(
            "No row has both a right answer and an explanation, so there is nothing to rate."
        )
    return chosen


def _options(
    example: Example, row: Row, answers: Sequence[str], rng: random.Random
) -> tuple[list[str], int]:
    """The answers to offer, and which of them the model gave."""
    if example.task == "esnlive":
        return list(_ENTAILMENT.values()), list(_ENTAILMENT).index(row.answer)
    if example.task == "vcr":
        return list(map(get_task("vcr").reference, example.choices)), int(
            row.answer.removeprefix("answer")
        )
    if example.choices:
        options = [c for c in example.choices if c == row.answer or c not in example.answers]
    else:
        pool = _YES_NO if row.answer in _YES_NO and set(_YES_NO) - set(example.answers) else answers
        wrong = [answer for answer in pool if answer not in example.answers]
        options = [row.answer, *rng.sample(wrong, min(2, len(wrong)))]
        rng.shuffle(options)
    return options, options.index(row.answer)


def _picture(example: Example, texts: Iterable[str]) -> bytes:
    """With the boxes that `texts` name drawn in, so that any form can show them."""
    image = decode_image(example.image)
    named = set(mentions(example.boxes).findall(" ".join(texts)))
    boxes, zoom = scaled_boxes(example, image.size, 1000), _SIDE / max(image.size)
    image = image.resize((max(1, round(image.width * zoom)), max(1, round(image.height * zoom))))
    pen, buffer = ImageDraw.Draw(image), io.BytesIO()
    for name in sorted(named):
        x1, y1, x2, y2 = (
            value * side / 1000 for value, side in zip(boxes[name], image.size * 2, strict=True)
        )
        pen.rectangle((min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)), outline="gold", width=3)
        pen.rectangle(pen.textbbox((x1 + 3, y1 + 3), name, font_size=22), fill="gold")
        pen.text((x1 + 3, y1 + 3), name, fill="black", font_size=22)
    image.save(buffer, "JPEG", quality=88)
    return buffer.getvalue()


def build(
    out: Path,
    rows: Sequence[Row],
    others: Sequence[Row] | None,
    examples: Iterable[Example],
    *,
    size: int,
    raters: int,
    seed: int,
    image_url: str,
) -> list[Item]:
    if out.is_file() or any(out.glob("*")):
        raise OfaxError(f"{out} is not empty, and may hold ratings. Choose another --out.")
    theirs = None if others is None else {(row.task, row.id): row for row in others}
    chosen = {(row.task, row.id): row for row in sample(rows, theirs, size, seed)}
    answers = {
        task: sorted({a for row in own for a in row.gold_answers if a})
        for task, own in by_task(rows).items()
    }
    items = {}
    with atomic_folder(out.resolve()) as folder:
        (folder / "images").mkdir()
        for example in (e for e in examples if (e.task, e.id) in chosen):
            row = chosen[key := (example.task, example.id)]
            rng = random.Random(f"{seed}/{key}")
            options, right = _options(example, row, answers[row.task], rng)
            question = get_task(row.task).reference(example.question)
            if row.task == "esnlive":
                question = f"What does the picture say about this statement? {question}"
            explanations = {
                "model": row.explanation,
                "reference": theirs[key].explanation if theirs else rng.choice(row.references),
            }
            name = f"{secrets.token_hex(12)}.jpg"
            # Boxes that only the dataset's explanation names would tell which one that is.
            (folder / "images" / name).write_bytes(_picture(example, [question, *options]))
            items[key] = Item(
                *key, question, options, right, explanations, list(row.references), name
            )
        if absent := [key[1] for key in chosen if key not in items]:
            raise OfaxError(
                f"The data lacks the row {absent[0]}. Give the --data that was evaluated."
            )
        ordered = [items[key] for key in chosen]
        against = "a second model" if theirs else "the dataset"
        database.create(
            folder / database.DATABASE,
            ordered,
            {"raters": raters, "seed": seed, "against": against},
        )
        mturk.write_batches(folder / "mturk", ordered, image_url, seed)
    return ordered
