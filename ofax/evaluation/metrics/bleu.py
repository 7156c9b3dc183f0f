"""BLEU-1 to 4 over the corpus, against the closest reference length."""

import functools

import numpy as np

from ofax.evaluation.metrics.base import Corpus, Metric, Unreadable
from ofax.evaluation.metrics.tokens import tokens_of
from ofax.evaluation.statistics import Array, Statistic


def _counts(corpus: Corpus) -> Array:
    from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test

    pairs = zip(*tokens_of(corpus), strict=True)
    cooked = (cook_test(said, cook_refs(references), "closest") for said, references in pairs)
    return np.array(
        [[c["testlen"], c["reflen"], *c["correct"], *c["guess"]] for c in cooked], float
    )


def bleu(order: int, corpus: Corpus) -> Statistic:
    if not any(len(text.split()) >= order for own in tokens_of(corpus).references for text in own):
        raise Unreadable(f"no reference has {order} word(s).")

    def formula(sums: Array) -> Array:  # The small terms are the library's.
        precisions = (sums[:, 2 : 2 + order] + 1e-15) / (sums[:, 6 : 6 + order] + 1e-9)
        brevity = np.exp(np.minimum(0, 1 - (sums[:, 1] + 1e-9) / (sums[:, 0] + 1e-15)))
        return precisions.prod(axis=1) ** (1 / order) * brevity

    return Statistic(corpus.shared.get(_counts, corpus), formula)


_MEANING = "Runs of up to {} word(s) shared with the references, from 0 to 100."
METRICS = [
    Metric(f"bleu{n}", f"BLEU-{n}", functools.partial(bleu, n), _MEANING.format(n))
    for n in (1, 2, 3, 4)
]
