"""The explanation metrics, each as counts per row and a formula over their sum.

In that form a metric is computed once, and then any subset or resampling of the rows is a
weighted sum. Values here run from 0 to 1, as in the libraries.
"""

import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ofax.evaluation.java import java_command
from ofax.evaluation.unavailable import Unavailable, Unreadable

Array = NDArray[np.float64]
Texts = Sequence[str]
References = Sequence[Sequence[str]]


@dataclass(frozen=True)
class Statistic:
    counts: Array  # [rows, k]
    formula: Callable[[Array], Array]  # Sums [samples, k] to values [samples].

    def __call__(self, weights: Array) -> Array:
        """One value for each row of `weights` [samples, rows]. NaN where they are all zero."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(weights.any(axis=1), self.formula(weights @ self.counts), np.nan)


def mean(values: ArrayLike) -> Statistic:
    column = np.asarray(values, dtype=np.float64)
    return Statistic(
        np.stack([column, np.ones_like(column)], 1), lambda sums: sums[:, 0] / sums[:, 1]
    )


def bleu(candidates: Texts, references: References) -> list[Statistic]:
    """BLEU-1 to 4 over the corpus, against the closest reference length."""
    from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test

    cooked = [
        cook_test(c, cook_refs(r), "closest") for c, r in zip(candidates, references, strict=True)
    ]
    counts = np.array(
        [[c["testlen"], c["reflen"], *c["correct"], *c["guess"]] for c in cooked], float
    )

    def up_to(order: int) -> Statistic:
        def formula(sums: Array) -> Array:  # The small terms are the library's.
            precisions = (sums[:, 2 : 2 + order] + 1e-15) / (sums[:, 6 : 6 + order] + 1e-9)
            brevity = np.exp(np.minimum(0, 1 - (sums[:, 1] + 1e-9) / (sums[:, 0] + 1e-15)))
            return precisions.prod(axis=1) ** (1 / order) * brevity

        return Statistic(counts, formula)

    return [up_to(order) for order in (1, 2, 3, 4)]


def require_words(references: References, count: int) -> bool:
    if not any(len(text.split()) >= count for texts in references for text in texts):
        raise Unreadable(f"no reference has {count} word(s).")
    return True


def meteor(counts: Sequence[Sequence[float]]) -> Statistic:
    """METEOR 1.5's formula for English, over the counts that its aligner gave for each row. With
    it here, saved counts need no Java process.
    """
    alpha, beta, gamma, delta = 0.85, 0.2, 0.6, 0.75
    stage_weights = np.array([1.0, 0.6, 0.8, 0.6])  # Exact, stem, synonym and paraphrase.

    def formula(sums: Array) -> Array:
        lengths, function_words = sums[:, :2], sums[:, 2:4]  # The candidate's, and the reference's.
        matched = stage_weights @ sums[:, 4:20].reshape(-1, 4, 4)
        weighted = delta * matched[:, :2] + (1 - delta) * matched[:, 2:]
        precision, recall = (
            weighted / (delta * (lengths - function_words) + (1 - delta) * function_words)
        ).T
        f_mean = precision * recall / (alpha * precision + (1 - alpha) * recall)
        chunks, words = sums[:, 20], sums[:, 21:23]
        is_perfect = (chunks == 1) & (words == lengths).all(1)
        fragmentation = np.where(is_perfect, 0, chunks / words.mean(1))
        return np.nan_to_num(f_mean * (1 - gamma * fragmentation**beta))

    return Statistic(np.array(counts), formula)


def rouge_l(candidates: Texts, references: References) -> Statistic:
    from pycocoevalcap.rouge.rouge import Rouge

    pairs = zip(candidates, references, strict=True)
    return mean([Rouge().calc_score([c], list(r)) if c else 0.0 for c, r in pairs])


def cider(candidates: Texts, references: References, among: NDArray[np.bool_]) -> Statistic:
    """CIDEr-D weighs words by how rare they are in the references of the rows `among`."""
    from pycocoevalcap.cider.cider import Cider

    rows, scores = np.flatnonzero(among).tolist(), np.zeros(len(candidates))
    truth = {row: list(references[row]) for row in rows}
    if len({frozenset(texts) for texts in truth.values()}) < 2:  # Every weight would be zero.
        raise Unreadable("it weighs words by rarity, so it needs rows whose references differ.")
    scores[rows] = Cider().compute_score(truth, {row: [candidates[row]] for row in rows})[1]
    return mean(scores)


def spice(candidates: Texts, references: References) -> Statistic:
    from pycocoevalcap.spice import spice as library

    java_command()
    folder = Path(library.__file__).with_name("lib")
    jars = [f"stanford-corenlp-3.6.0{tail}.jar" for tail in ("", "-models")]
    if not all((folder / jar).is_file() for jar in jars):  # The library would download 400 MB.
        raise Unavailable(
            f"SPICE needs Java 8, and {' and '.join(jars)} from Stanford CoreNLP in the folder "
            "pycocoevalcap/spice/lib of this Python environment."
        )
    try:
        _, rows = library.Spice().compute_score(
            dict(enumerate(map(list, references))), {i: [c] for i, c in enumerate(candidates)}
        )
    except (subprocess.CalledProcessError, OSError) as error:
        raise Unavailable(f"SPICE failed ({error}). It needs Java 8 and 8 GB of memory.") from None
    return mean(np.nan_to_num([row["All"]["f"] for row in rows]))
