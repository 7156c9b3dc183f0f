"""Runs the user's own functions over saved predictions."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ofax.evaluation.metrics import Array
from ofax.evaluation.predictions import Row
from ofax.measures import OwnMeasure
from ofax.records import Example, Prediction, in_words

Examples = Callable[[Sequence[Row]], Iterable[Example]]
"""Given one task's rows, the data's examples that they may be about, with their pictures."""


def prediction_of(row: Row) -> Prediction:
    whole = in_words(row.answer, row.explanation)
    return Prediction(
        row.id,
        row.answer,
        row.explanation,
        whole if row.text is None else row.text,
        cut=bool(row.cut),
        confidence=row.confidence,
        probabilities=row.probabilities,
        choice=row.choice,
    )


def _example_of(row: Row) -> Example:
    """What the row itself holds of it, which is all but the picture and its boxes."""
    return Example(
        row.id,
        row.task,
        row.question or "",
        choices=row.choices or (),
        answers=row.gold_answers,
        explanations=row.references,
        file=row.file or "",
        columns=row.columns or {},
        context=row.context or "",
    )


def own_values(
    measures: Sequence[OwnMeasure], rows: Sequence[Row], examples: Examples | None
) -> dict[str, Array]:
    """Each measure's value for each row. One picture at a time is in memory."""
    values = {measure.label: np.zeros(len(rows)) for measure in measures}
    waiting = {(row.task, row.id): place for place, row in enumerate(rows)}

    def measure_row(example: Example, place: int) -> None:
        for measure in measures:
            values[measure.label][place] = measure(example, prediction_of(rows[place]))

    with_pictures = examples(rows) if measures and examples else ()
    for example in with_pictures:
        place = waiting.pop((example.task, example.id), None)
        if place is not None:
            columns = {**example.columns, **(rows[place].columns or {})}
            measure_row(dataclasses.replace(example, columns=columns), place)
    for place in waiting.values():
        measure_row(_example_of(rows[place]), place)
    return values
