"""ROUGE-L, as the mean over the rows."""

from ofax.evaluation.metrics.base import Corpus, Metric
from ofax.evaluation.metrics.tokens import tokens_of
from ofax.evaluation.statistics import Statistic, mean


def rouge_l(corpus: Corpus) -> Statistic:
    from pycocoevalcap.rouge.rouge import Rouge

    pairs = zip(*tokens_of(corpus), strict=True)
    return mean([Rouge().calc_score([said], texts) if said else 0.0 for said, texts in pairs])


METRIC = Metric("rouge_l", "ROUGE-L", rouge_l, "Words shared in their order, from 0 to 100.")
