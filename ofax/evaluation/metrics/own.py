"""A user's own function, as a metric."""

import dataclasses

from ofax.evaluation.metrics.base import Corpus, Metric
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics import Statistic, mean
from ofax.measures import OwnMeasure
from ofax.records import Example
from ofax.replies import in_words


def own_metric(measure: OwnMeasure) -> Metric:
    def of_row(row: Row, example: Example) -> float:
        text = row.said.text or in_words(row.said.answer, row.said.explanation)
        example = dataclasses.replace(example, columns=row.example.columns)
        return measure(example, dataclasses.replace(row.said, text=text))

    def compute(corpus: Corpus) -> Statistic:
        """One picture at a time is in memory."""
        rows = {row.id: row for row in corpus.rows}
        seen = {e.id: of_row(rows[e.id], e) for e in corpus.examples(corpus.rows) if e.id in rows}
        return mean([seen[r.id] if r.id in seen else of_row(r, r.example) for r in corpus.rows])

    name = measure.label
    return Metric(name, name, compute, scale=1, is_percentage=False, needs_references=False)
