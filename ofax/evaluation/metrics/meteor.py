"""METEOR 1.5 for English. Java aligns each row, and saved counts need only the formula here."""

import numpy as np

from ofax.evaluation.metrics.base import Corpus, Metric
from ofax.evaluation.metrics.java import Aligner
from ofax.evaluation.metrics.tokens import english_tokens_of
from ofax.evaluation.statistics import Array, Statistic

_ALPHA = 0.85
_BETA = 0.2
_GAMMA = 0.6
_DELTA = 0.75
_STAGE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])  # Exact, stem, synonym and paraphrase.


def formula(sums: Array) -> Array:
    lengths = sums[:, :2]  # The candidate's, and the reference's.
    function_words = sums[:, 2:4]
    matched = _STAGE_WEIGHTS @ sums[:, 4:20].reshape(-1, 4, 4)
    weighted = _DELTA * matched[:, :2] + (1 - _DELTA) * matched[:, 2:]
    possible = _DELTA * (lengths - function_words) + (1 - _DELTA) * function_words
    precision, recall = (weighted / possible).T
    f_mean = precision * recall / (_ALPHA * precision + (1 - _ALPHA) * recall)
    chunks = sums[:, 20]
    words = sums[:, 21:23]
    is_perfect = (chunks == 1) & (words == lengths).all(1)
    fragmentation = np.where(is_perfect, 0, chunks / words.mean(1))
    return np.nan_to_num(f_mean * (1 - _GAMMA * fragmentation**_BETA))


def meteor(corpus: Corpus) -> Statistic:
    def align(pairs: list[tuple[str, list[str]]]) -> list[list[float]]:
        return [corpus.shared.open(Aligner).counts(*pair) for pair in pairs]

    pairs = list(zip(*english_tokens_of(corpus), strict=True))
    return Statistic(np.array(corpus.kept.get("METEOR", pairs, align)), formula)


METRIC = Metric("meteor", "METEOR", meteor, "Shared words, stems and synonyms, from 0 to 100.")
