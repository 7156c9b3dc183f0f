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
from ofax.evaluation.answers import ACCURACIES
from ofax.evaluation.metrics import METRICS
from ofax.evaluation.metrics.boxes import match
from ofax.evaluation.protocols import PROTOCOLS
from ofax.evaluation.reporting.decisions import column_filter
from ofax.evaluation.reporting.plots import Log, confidence_plots, training_plots
from ofax.evaluation.reporting.published import CAVEAT, published_tables
from ofax.evaluation.reporting.scores import score_notes, score_tables, score_verdict
from ofax.evaluation.rows import Row, by_task
from ofax.evaluation.statistics.labels import confusion_columns
from ofax.evaluation.statistics.slices import values_in
from ofax.models.boxes import Shown
from ofax.pages import render_page
from ofax.records import Example, Prediction, boxes_in
from ofax.replies import in_words
from ofax.results import Scores

REPORT = "report.html"
_PIXEL_BUDGET = 300_000_000
"""Shared by all the pictures, which keeps the largest reports to some tens of megabytes."""
_MOST_FILTERS = 6
_OF_BOXES = ("pointing", "boxes found", "floor")

TERMS = {
    "Protocol": "The rules of scoring. Figures can be compared only under the same one.",
    "soft": "Accuracy with partial credit: in VQA-X, 30% for each person who gave the answer.",
    "any, most votes": "Accuracy if any accepted answer counts in full, or only the one that most "
    "people gave.",
    "guessing": "The accuracy of giving each question its commonest answer, without looking.",
    "lead": "The model's accuracy less that of guessing. It counts if its interval is above 0.",
    "lenient": "As soft, but forgiving letter case, punctuation and articles.",
    "filtered": "Explanations are scored only where the answer was right, as the papers do.",
    "unfiltered": "All explanations are scored.",
    "scaled": "The unfiltered score times the share of right answers.",
    "refs": "References for each row: the explanations that people wrote.",
    **{metric.label: metric.meaning for metric in METRICS.values() if metric.meaning},
    "floor": "What a fixed box gets: the better of training's mean box, and the whole picture.",
    "ECE": "The mean gap between confidence and accuracy, in points. Lower is better.",
    "AUROC": "How often a right answer has more confidence than a wrong one. 50 is chance.",
    "precision, recall, F1": "Of the rows given an answer, the share that have it; of those that "
    "have it, the share that were given it; and the harmonic mean of the two.",
    "[low, high]": "A 95% interval, from resampling the pictures. For an accuracy it is exact "
    "where the pictures are few, or nearly all rows agree.",
    "-": "Not measured. The notes under the tables say why.",
}


def write_report(
    path: Path,
    scores: Scores,
    rows: Sequence[Row],
    examples: Iterable[Example],
    split: str,
    training: tuple[Log, Log] | None = None,
    about: Mapping[str, str] | None = None,
) -> None:
    """`examples` come with those of one image together. `about` names the model and the data."""
    said = {(row.task, row.id): row for own in by_task(rows).values() for row in own}
    side = int(min(max((_PIXEL_BUDGET / len({row.picture for row in rows})) ** 0.5, 96), 640))
    groups = (
        list(group) for _, group in itertools.groupby(examples, lambda example: example.pictures)
    )
    threads = min(usable_cores(), 16)
    credit = ACCURACIES[PROTOCOLS[scores["protocol"]].accuracy]
    columns = _filters(rows, scores)
    confused = _confusion_cells(rows, ACCURACIES[PROTOCOLS[scores["protocol"]].right])
    cards: list[dict[str, Any]] = []
    pictures: list[str] = []

    def of_group(group: Sequence[Example]) -> tuple[str | None, list[dict[str, Any]]]:
        """The thumbnail of examples that share their pictures, and their cards."""
        own = [said[example.task, example.id] for example in group]
        texts = [_card(row, columns, credit) | confused.get((row.task, row.id), {}) for row in own]
        if not group[0].pictures:
            return None, texts
        shown = Shown.of(group[0].pictures)
        for card, example, row in zip(texts, group, own, strict=True):
            card |= _boxes(shown, example, row.said)
        return data_url(shown.image, side * min(len(group[0].pictures), 2)), texts

    for picture, own in ordered_map(of_group, groups, threads, 4 * threads):
        cards += (card | {"picture": len(pictures) if picture else None} for card in own)
        pictures += [picture] if picture else []
    has_boxes = any(row.example.evidence or row.said.evidence for row in rows)
    published = published_tables(scores, split)
    page = render_page(
        "report",
        title=f"{', '.join(scores['tasks'])}: {split} split",
        verdict=score_verdict(scores),
        tables=[*score_tables(scores), *published],
        notes=[*score_notes(scores), CAVEAT] if published else score_notes(scores),
        about=about or {},
        terms={name: text for name, text in TERMS.items() if has_boxes or name not in _OF_BOXES},
        has_boxes=has_boxes,
        training=training_plots(*training) if training and training[0] else None,
        samples=training[0][-1].get("samples") if training and training[0] else None,
        confidence=confidence_plots(rows, credit),
        tasks=list(scores["tasks"]),
        columns={name: (column_filter(name), values) for name, values in columns.items()},
        answers={
            side: sorted({cell[side] for cell in confused.values()}) for side in ("right", "said")
        },
        data={"rows": cards, "pictures": pictures},
    )
    write_text(path, page)


def _confusion_cells(
    rows: Sequence[Row], credit: Callable[[Row], float]
) -> dict[tuple[str, str], dict[str, str]]:
    """Where each row stands in its task's confusion table."""
    cells = {}
    for task, own in by_task(rows).items():
        labelled = [row for row in own if row.labelled]
        for row, said in zip(labelled, confusion_columns(labelled, credit), strict=False):
            cells[task, row.id] = {"right": row.example.best_answer, "said": said}
    return cells


def _filters(rows: Sequence[Row], scores: Scores) -> dict[str, list[str]]:
    """The values of each column that was sliced by, and of the user's others that have few."""
    asked = [name for result in scores["tasks"].values() for name in result.get("by", ())]
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys([*asked, *(name for row in rows for name in row.example.columns)]):
        values = sorted({value for row in rows for value in values_in(row, name)})
        is_grouping = 1 < len(values) <= min(30, len(rows) / 2) and max(map(len, values)) < 80
        if name in asked or (is_grouping and len(found) < _MOST_FILTERS):
            found[name] = values
    return found


def _percent(confidence: float) -> str:
    """With enough digits to tell apart answers that are all but certain."""
    doubt = max(1 - confidence, 1e-8)
    return f"{confidence:.{max(math.ceil(-math.log10(doubt)) - 1, 1)}%}"


def _boxes(shown: Shown, example: Example, said: Prediction) -> dict[str, Any]:
    pointed = {"evidence": said.evidence, "truth": example.evidence}
    placed = {name: shown.placed(example, own) for name, own in pointed.items() if own}
    return {"boxes": shown.named_boxes(example), **placed}


def _describe_boxes(row: Row) -> str:
    parts = [f"{len(boxes_in(row.said.evidence))} given"]
    if row.said.broken_boxes:
        parts.append(f"{row.said.broken_boxes} broken")
    if row.example.evidence is not None:
        matched = match(row.said.evidence, row.example.evidence)
        parts.append(f"{matched.found} of {matched.true} found")
        parts.append(f"pointing {100 * matched.pointing:.0f}")
    return ", ".join(parts)


def _card(row: Row, columns: Iterable[str], credit_of: Callable[[Row], float]) -> dict[str, Any]:
    """The page shows, and searches, exactly these lines."""
    example = row.example
    task = row.rules

    def named(answer: str) -> str:
        return f"{answer} ({text})" if (text := task.choice(example, answer)) else answer

    earned = credit_of(row)
    verdict = "right" if earned == 1 else "partly right" if earned else "wrong"
    gold = (
        f"{named(answer)} [{credit:.0%}]" if credit < 1 else named(answer)
        for answer, credit in example.answers.items()
    )
    lines = [("Context:", textwrap.shorten(example.context, 600))] if example.context else []
    lines.append(("Question:", task.reference(example.question)))
    if example.choices:
        lines.append(("Choices:", "; ".join(map(named, task.candidates(example)))))
    lines.append(("Model:", in_words(named(row.said.answer), row.said.explanation)))
    if row.said.confidence is not None:
        lines.append(("Confidence:", _percent(row.said.confidence)))
    if example.evidence or row.said.evidence or row.said.broken_boxes:
        lines.append(("Boxes:", _describe_boxes(row)))
    if example.answers:
        lines.append(("Accepted:", ", ".join(gold)))
    lines += (("Reference:", text) for text in example.explanations)
    lines += ((f"{name}:", ", ".join(values_in(row, name))) for name in columns)
    return {
        "name": " ".join(filter(None, (row.task, row.id, example.file))),
        "task": row.task,
        "confidence": row.said.confidence,
        "verdict": verdict if row.labelled else "unlabelled",
        "cells": [values_in(row, name) for name in columns],
        "lines": lines,
    }
