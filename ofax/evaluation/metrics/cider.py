"""CIDEr-D, which weighs words by how rare they are in the references of the rows in a view."""

import dataclasses
import functools

import numpy as np

from ofax.evaluation.metrics.base import Corpus, Metric, Unreadable
from ofax.evaluation.metrics.tokens import tokens_of
from ofax.evaluation.statistics import Statistic, mean


def cider(corpus: Corpus) -> Statistic:
    from pycocoevalcap.cider.cider import Cider

    tokens = tokens_of(corpus)

    @functools.cache
    def among(places: tuple[int, ...]) -> Statistic:
        truth = {place: tokens.references[place] for place in places}
        scores = np.zeros(len(corpus.rows))
        if len(set(map(frozenset, truth.values()))) < 2:  # Every weight would be zero.
            return mean(scores + np.nan)
        said = {place: [tokens.explanations[place]] for place in places}
        scores[list(places)] = Cider().compute_score(truth, said)[1]
        return mean(scores)

    whole = among(tuple(place for place, row in enumerate(corpus.rows) if row.references))
    if np.isnan(whole.counts).any():
        raise Unreadable("it weighs words by rarity, so it needs rows whose references differ.")
    return dataclasses.replace(whole, refit=among)


_MEANING = "Shared phrases, with more weight on rare ones, from 0 to 1,000."
METRIC = Metric("cider", "CIDEr", cider, _MEANING, is_percentage=False)
