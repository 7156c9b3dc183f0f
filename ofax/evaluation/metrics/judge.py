"""A judge's ratings, as a metric: the mean over the rows that have a picture."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ofax.common.console import log, progress
from ofax.common.files import user_cache
from ofax.errors import OfaxError
from ofax.evaluation.metrics.base import Corpus, Metric
from ofax.evaluation.row_scores import RowScores
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics import Statistic, mean
from ofax.records import Example

if TYPE_CHECKING:
    from ofax.predict.judge import Judge

JUDGE = "judge"
_AT_ONCE = 16


@contextmanager
def _opened(model: str) -> Iterator["Judge"]:
    """If the job fails, the replies of a judge behind an address wait for its next attempt."""
    from ofax.predict.judge import Judge  # It imports torch, which scoring seldom needs.

    judge = Judge(model)
    with judge.answerer.remembering(user_cache(f"ratings-{judge.answerer.digest!s:.16}")):
        yield judge


def judge_metric(model: str) -> Metric:
    def compute(corpus: Corpus) -> Statistic:
        judge = corpus.shared.open(_opened, model)
        found = ratings(judge, corpus.rows, corpus.examples(corpus.rows), corpus.kept)
        values = [found.get(row.id, 0) for row in corpus.rows]
        return mean(values, counted=[row.id in found for row in corpus.rows])

    return Metric(JUDGE, JUDGE, compute, scale=1, needs_references=False)


def ratings(
    judge: "Judge", rows: Sequence[Row], examples: Iterable[Example], kept: RowScores
) -> dict[str, float]:
    """By id, of those of a task's rows that have a picture."""
    said = {row.id: row.said for row in rows}

    def rate(some: Sequence[Example]) -> list[float]:
        pairs = {}
        for example in some:
            pictures = hashlib.sha256(b"".join(example.pictures)).hexdigest()
            text = judge.prompt(example, said[example.id]).text
            pairs[example.id, pictures, example.context, text] = (example, said[example.id])
        name = f"judge:{judge.answerer.digest}"
        return kept.get(name, list(pairs), lambda new: judge([pairs[k] for k in new]), quiet=True)

    task = rows[0].task
    found: dict[str, float] = {}
    waiting = (example for example in examples if example.image and example.id in said)
    with progress(f"{task}: judging", len(rows), unit=" rows", leave=False) as bar:
        while some := list(itertools.islice(waiting, _AT_ONCE)):
            found.update(zip((example.id for example in some), rate(some), strict=True))
            bar.update(len(some))
    if not found:
        raise OfaxError(
            f"The judge has no picture for {task}. Give --data: these rows, as `ofax shard` "
            "wrote them."
        )
    if lacking := len(rows) - len(found):
        log.warning(f"{lacking:,} of {len(rows):,} {task} rows have no picture to judge by.")
    return found
