"""report.html: scores, learning curves and every example, in one file that needs no server."""

import base64
import io
import itertools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ofax.common.files import write_text
from ofax.common.images import decode_image
from ofax.common.threads import ordered_map, usable_cores
from ofax.evaluation.curves import Log, draw_curves
from ofax.evaluation.predictions import Row
from ofax.evaluation.published import CAVEAT, published_tables
from ofax.evaluation.tables import score_notes, score_tables
from ofax.models.boxes import scaled_boxes
from ofax.pages import render_page
from ofax.records import Example
from ofax.tasks import get_task

REPORT = "report.html"
_PIXEL_BUDGET = 300_000_000
"""Shared by all the pictures, which keeps the largest reports to some tens of megabytes."""


def write_report(
    path: Path,
    scores: Mapping[str, Any],
    rows: Sequence[Row],
    examples: Iterable[Example],
    split: str,
    training: tuple[Log, Log] | None = None,
) -> None:
    """`examples` come with those of one image together, as shards hold them."""
    said = {(row.task, row.id): row for row in rows}
    side = int(min(max((_PIXEL_BUDGET / len({row.image for row in rows})) ** 0.5, 96), 400))
    groups = (
        list(group) for _, group in itertools.groupby(examples, lambda example: example.image)
    )
    threads = min(usable_cores(), 16)
    cards: list[dict[str, Any]] = []
    pictures: list[str] = []
    for group, picture, size in ordered_map(
        lambda g: (g, *_thumbnail(g[0], side)), groups, threads, 4 * threads
    ):
        cards += [_card(e, said[e.task, e.id], len(pictures), size) for e in group]
        pictures.append(picture)
    published = published_tables(scores, split)
    page = render_page(
        "report",
        title=f"{', '.join(scores['tasks'])}: {split} split",
        tables=[*score_tables(scores), *published],
        notes=[*score_notes(scores), *[CAVEAT] * bool(published)],
        curves=draw_curves(*training) if training and training[0] else None,
        tasks=list(scores["tasks"]),
        data={"rows": cards, "pictures": pictures},
    )
    write_text(path, page)


def _thumbnail(example: Example, side: int) -> tuple[str, tuple[int, int]]:
    image, buffer = decode_image(example.image), io.BytesIO()
    size = image.size
    image.thumbnail((side, side))
    image.save(buffer, "WEBP", quality=60, method=2)
    return base64.b64encode(buffer.getvalue()).decode(), size


def _card(example: Example, row: Row, picture: int, size: tuple[int, int]) -> dict[str, Any]:
    tidy = get_task(example.task).reference
    return {
        "id": row.id,
        "task": row.task,
        "picture": picture,
        "boxes": scaled_boxes(example, size, 1000),
        "question": tidy(example.question),
        "choices": [tidy(choice) for choice in example.choices],
        "answer": row.answer,
        "explanation": row.explanation,
        "verdict": ("right" if row.credit else "wrong") if row.labelled else "unlabelled",
        "gold": list(row.gold_answers),
        "references": row.references,
    }
