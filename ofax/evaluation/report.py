"""report.html: scores, learning curves and every example, in one file that needs no server."""

import itertools
import math
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ofax.common.files import write_text
from ofax.common.images import data_url
from ofax.common.threads import ordered_map, usable_cores
from ofax.evaluation.answers import credit_under
from ofax.evaluation.plots import Log, confidence_plots, training_plots
from ofax.evaluation.predictions import Row
from ofax.evaluation.published import CAVEAT, published_tables
from ofax.evaluation.slices import value_in
from ofax.evaluation.tables import score_notes, score_tables
from ofax.models.boxes import as_shown, scaled_boxes
from ofax.pages import render_page
from ofax.records import Example, in_words
from ofax.tasks import get_task

REPORT = "report.html"
_PIXEL_BUDGET = 300_000_000
"""Shared by all the pictures, which keeps the largest reports to some tens of megabytes."""
_MOST_FILTERS = 6

TERMS = {
    "Protocol": "The rules of scoring. Figures can be compared only under the same one.",
    "soft": "Accuracy with partial credit: in VQA-X, 30% for each person who gave the answer.",
    "any, majority": "Accuracy if any accepted answer counts in full, or only the commonest.",
    "lenient": "As soft, but forgiving letter case, punctuation and articles.",
    "filtered": "Explanations are scored only where the answer was right, as the papers do.",
    "unfiltered": "All explanations are scored.",
    "scaled": "The unfiltered score times the share of right answers.",
    "refs": "References for each row: the explanations that people wrote.",
    "BLEU, ROUGE-L, METEOR": "Words and phrases shared with the references, from 0 to 100.",
    "CIDEr": "The same, with more weight on rare phrases, from 0 to 1,000.",
    "SPICE": "Objects and relations shared with the references.",
    "BERTScore": "Likeness in meaning, by a language model. Unrelated texts still get about 70.",
    "ECE": "The mean gap between confidence and accuracy, in points. Lower is better.",
    "AUROC": "How often a right answer has more confidence than a wrong one. 50 is chance.",
    "precision, recall, F1": "Of the rows given an answer, the share that have it; of those that "
    "have it, the share that were given it; and the harmonic mean of the two.",
    "[low, high]": "A 95% interval, from resampling the pictures.",
    "-": "Not measured. The notes under the tables say why.",
}


def write_report(
    path: Path,
    scores: Mapping[str, Any],
    rows: Sequence[Row],
    examples: Iterable[Example],
    split: str,
    training: tuple[Log, Log] | None = None,
    about: Mapping[str, str] | None = None,
) -> None:
    """`examples` come with those of one image together. `about` names the model and the data."""
    said = {(row.task, row.id): row for row in rows}
    side = int(min(max((_PIXEL_BUDGET / len({row.image for row in rows})) ** 0.5, 96), 640))
    groups = (
        list(group) for _, group in itertools.groupby(examples, lambda example: example.pictures)
    )
    threads = min(usable_cores(), 16)
    credit = credit_under(scores["protocol"])
    cards: list[dict[str, Any]] = []
    pictures: list[str] = []
    for group, picture, boxes in ordered_map(
        lambda g: (g, *_thumbnail(g, side)), groups, threads, 4 * threads
    ):
        place = len(pictures) if picture else None
        cards += [
            _card(e, said[e.task, e.id], place, own, credit)
            for e, own in zip(group, boxes, strict=True)
        ]
        pictures += [picture] if picture else []
    columns = _filters(rows, scores)
    for card in cards:
        row = said[card["task"], card["id"]]
        card["cells"] = [value_in(row, column) for column in columns]
        card["lines"] += [(f"{name}:", value_in(row, name)) for name in columns]
    published = published_tables(scores, split)
    page = render_page(
        "report",
        title=f"{', '.join(scores['tasks'])}: {split} split",
        tables=[*score_tables(scores), *published],
        notes=[*score_notes(scores), CAVEAT] if published else score_notes(scores),
        about=about or {},
        terms=TERMS,
        training=training_plots(*training) if training and training[0] else None,
        samples=training[0][-1].get("samples") if training and training[0] else None,
        confidence=confidence_plots(rows, credit),
        tasks=list(scores["tasks"]),
        columns=columns,
        data={"rows": cards, "pictures": pictures},
    )
    write_text(path, page)


Boxes = dict[str, list[int]]


def _filters(rows: Sequence[Row], scores: Mapping[str, Any]) -> dict[str, list[str]]:
    """The values of each column that was sliced by, and of the user's others that have few."""
    asked = [name for result in scores["tasks"].values() for name in result.get("by", ())]
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys([*asked, *(name for row in rows for name in row.columns or ())]):
        values = sorted({value_in(row, name) for row in rows})
        is_grouping = 1 < len(values) <= min(30, len(rows) / 2) and max(map(len, values)) < 80
        if name in asked or (is_grouping and len(found) < _MOST_FILTERS):
            found[name] = values
    return found


def _percent(confidence: float) -> str:
    """With enough digits to tell apart answers that are all but certain."""
    doubt = max(1 - confidence, 1e-8)
    return f"{confidence:.{max(math.ceil(-math.log10(doubt)) - 1, 1)}%}"


def _thumbnail(group: Sequence[Example], side: int) -> tuple[str | None, list[Boxes]]:
    """Of examples that share their pictures, with each one's boxes."""
    image, _ = as_shown(group[0])
    if image is None:
        return None, [{} for _ in group]
    if group[0].more_images:
        return data_url(image, 2 * side), [as_shown(e)[1] if e.boxes else {} for e in group]
    return data_url(image, side), [scaled_boxes(example, image.size, 1000) for example in group]


def _card(
    example: Example, row: Row, picture: int | None, boxes: Boxes, credit_of: Callable[[Row], float]
) -> dict[str, Any]:
    """The page shows, and searches, exactly these lines."""
    task = get_task(example.task)

    def named(answer: str) -> str:
        return f"{answer} ({text})" if (text := task.choice(example, answer)) else answer

    earned = credit_of(row)
    verdict = "right" if earned == 1 else "partly right" if earned else "wrong"
    gold = (
        f"{named(answer)} [{credit:.0%}]" if credit < 1 else named(answer)
        for answer, credit in row.gold_answers.items()
    )
    lines = [("Context:", textwrap.shorten(example.context, 600))] if example.context else []
    lines.append(("Question:", task.reference(example.question)))
    if example.choices:
        lines.append(("Choices:", "; ".join(map(named, task.candidates(example)))))
    lines.append(("Model:", in_words(named(row.answer), row.explanation)))
    if row.confidence is not None:
        lines.append(("Confidence:", _percent(row.confidence)))
    if row.gold_answers:
        lines.append(("Accepted:", ", ".join(gold)))
    return {
        "name": " ".join(filter(None, (row.task, row.id, row.file))),
        "task": row.task,
        "id": row.id,
        "picture": picture,
        "boxes": boxes,
        "confidence": row.confidence,
        "verdict": verdict if row.labelled else "unlabelled",
        "lines": lines + [("Reference:", text) for text in row.references],
    }
