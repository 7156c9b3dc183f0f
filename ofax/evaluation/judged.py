"""Runs a judge over saved predictions."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ofax.common.console import log, progress
from ofax.errors import OfaxError
from ofax.evaluation.metrics import Statistic
from ofax.evaluation.own import Examples, prediction_of
from ofax.evaluation.predictions import Row
from ofax.evaluation.row_scores import RowScores
from ofax.records import Example

if TYPE_CHECKING:
    from ofax.judge import Judge

_AT_ONCE = 16


def judged(
    judge: "Judge", rows: Sequence[Row], examples: Examples | None, kept: RowScores
) -> Statistic:
    """The mean over the rows that have a picture."""
    places = {(row.task, row.id): place for place, row in enumerate(rows)}
    counts = np.zeros((len(rows), 2))

    def rate(some: Sequence[Example]) -> None:
        said = {}
        for example in some:
            pair = example, prediction_of(rows[places[example.task, example.id]])
            pictures = hashlib.sha256(b"".join(example.pictures)).hexdigest()
            said[example.id, pictures, example.context, judge.prompt(*pair).text] = pair
        name = f"judge:{judge.predictor.digest}"
        ratings = kept.get(
            name, list(said), lambda new: judge([said[key] for key in new]), quiet=True
        )
        kept.save()
        for (example, _), rating in zip(said.values(), ratings, strict=True):
            counts[places[example.task, example.id]] = rating, 1

    found = (
        e for e in (examples(rows) if examples else ()) if e.image and (e.task, e.id) in places
    )
    with progress(f"{rows[0].task}: judging", len(rows), unit=" rows", leave=False) as bar:
        while some := list(itertools.islice(found, _AT_ONCE)):
            rate(some)
            bar.update(len(some))
    if not counts[:, 1].any():
        raise OfaxError(
            f"The judge has no picture for {rows[0].task}. Give --data: these rows, as "
            "`ofax shard` wrote them."
        )
    if lacking := int((counts[:, 1] == 0).sum()):
        log.warning(
            f"{lacking:,} of {len(rows):,} {rows[0].task} rows have no picture to judge by."
        )
    return Statistic(counts, lambda sums: sums[:, 0] / sums[:, 1])
