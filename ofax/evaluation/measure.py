"""Runs the metrics over one task's rows, once, under one protocol."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ofax.common.privacy import without_secrets
from ofax.evaluation.answers import ACCURACIES
from ofax.evaluation.folder import looks_at
from ofax.evaluation.metrics import METRICS
from ofax.evaluation.metrics.base import Corpus, Metric, Shared, Unavailable, Unreadable
from ofax.evaluation.metrics.bertscore import BertScore, describe_model
from ofax.evaluation.metrics.judge import judge_metric
from ofax.evaluation.metrics.own import own_metric
from ofax.evaluation.protocols import PROTOCOLS, Protocol, any_untuned
from ofax.evaluation.row_scores import RowScores
from ofax.evaluation.rows import Results, Row
from ofax.evaluation.settings import Scoring
from ofax.evaluation.statistics import Array, Estimator, Mask, Statistic, mean, share
from ofax.evaluation.statistics.calibration import auroc, ece
from ofax.evaluation.statistics.lead import against_guessing
from ofax.measures import OwnMeasure
from ofax.results import NO_EXPLANATIONS, NO_REFERENCES, NOT_ASKED, Guess, Method

_NLXGPT_MATCH = 0.92
_NAMES_A_CHOICE = re.compile(r"answer\d")

Key = tuple[str, str]
"""A view, "accuracies" or "calibration", and a name within it."""


@dataclass(frozen=True)
class Measured:
    corpus: Corpus
    protocol: Protocol
    credits: dict[str, Array]
    """Each row's, under each kind of accuracy."""
    statistics: dict[Metric, Statistic]
    labelled: Mask
    explained: Mask
    """The rows that have a reference."""
    withheld: Mapping[str, str]
    looks: int

    @property
    def passed(self) -> Mask:
        """The rows that the protocol's filter keeps."""
        return self.credits[self.protocol.filter] > 0

    def view(self, among: Mask | bool = True) -> dict[Metric, Estimator]:
        found = {}
        for metric, statistic in self.statistics.items():
            scorable = self.explained | (not metric.needs_references)
            found[metric] = metric.estimator(statistic, self.corpus.rows, among & scorable)
        return found

    def estimators(self) -> dict[Key, Estimator]:
        """Of every figure that these rows can give."""
        found: dict[Key, Estimator] = {}
        right = (self.credits[self.protocol.right] > 0).astype(np.float64)
        if "accuracies" not in self.withheld:
            for name, credits in self.credits.items():
                found["accuracies", name] = share(credits, self.labelled)
            confidence = np.array([row.said.confidence for row in self.corpus.rows], float)
            if not np.isnan(confidence).any():
                found["calibration", "ece"] = Estimator(ece(confidence, right), self.labelled)
                found["calibration", "auroc"] = Estimator(auroc(confidence, right), self.labelled)
        views = {
            "filtered": self.view(self.passed),
            "unfiltered": self.view(),
            "scaled": {m: _times(e, mean(right)) for m, e in self.view(self.labelled).items()},
        }
        for view, estimators in views.items():
            found |= {(view, m.name): e for m, e in estimators.items() if self._gives(view, m)}
        return found

    def _gives(self, view: str, metric: Metric) -> bool:
        reason = self.withheld.get(view)
        if reason in (NO_EXPLANATIONS, NO_REFERENCES) and not metric.needs_references:
            return view == "unfiltered" or "accuracies" not in self.withheld
        return reason is None


def guess_of(runs: Sequence[Measured]) -> Guess | None:
    """Of one system's runs on the same rows."""
    if any("accuracies" in run.withheld for run in runs):
        return None
    credit = ACCURACIES[runs[0].protocol.accuracy]
    looks = max(run.looks for run in runs)
    return against_guessing([run.corpus.rows for run in runs], credit, looks)


def _times(estimator: Estimator, share: Statistic) -> Estimator:
    """Both factors come from the same rows."""
    return Estimator(lambda w: estimator.compute(w) * share(w), estimator.rows, estimator.scale)


class Scorer(Shared):
    """Also notes why any metric could not run."""

    def __init__(self, scoring: Scoring, runs: Sequence[Results] = ()) -> None:
        """All the `runs` get one protocol."""
        super().__init__()
        self.scoring = scoring
        self.for_untuned = not scoring.protocol and any(any_untuned(run.rows) for run in runs)
        self.protocol = PROTOCOLS[scoring.protocol or ("lenient" if self.for_untuned else "ofax")]
        asked = METRICS if scoring.metrics is None else scoring.metrics
        self.metrics = {
            name: metric
            for name, metric in METRICS.items()
            if metric.counts is None or any(metric.counts(row) for run in runs for row in run.rows)
        }
        self._absent = {name: NOT_ASKED for name in self.metrics if name not in asked}
        own = [own_metric(each) for each in asked if isinstance(each, OwnMeasure)]
        own += [judge_metric(scoring.judge)] if scoring.judge else []
        self.metrics |= {metric.name: metric for metric in own}
        self._unread: dict[str, dict[str, str]] = {}

    @property
    def missing(self) -> dict[str, str]:
        """Why each metric has no figure, for some tasks or for all."""
        partly = {name: " ".join(reasons.values()) for name, reasons in self._unread.items()}
        return partly | self._absent

    def method(self, samples: int) -> Method:
        method: Method = {
            "accuracy": self.protocol.accuracy,
            "filter": self.protocol.filter,
            "tokens": "PTB" if self.protocol.ptb else "untokenised",
            "bertscore": describe_model(self.scoring.bertscore_model),
            "bootstrap_samples": samples,
        }
        if self.for_untuned:
            method["untuned"] = True
        if self.scoring.judge:
            method["judge"] = without_secrets(self.scoring.judge)
        return method

    def measure(self, rows: Sequence[Row], results: Results) -> Measured:
        """Of those of the `results` that are of one task."""
        task = rows[0].task
        corpus = Corpus(
            rows,
            [row.rules.as_scored(self._explanation(row)) for row in rows],
            self.protocol.ptb,
            self.scoring.bertscore_model,
            results.examples,
            RowScores(results.folders.get(task)),
            self,
        )
        statistics = {}
        has_pairs = results.withheld.get("unfiltered") not in (NO_EXPLANATIONS, NO_REFERENCES)
        has_pairs = has_pairs and any(row.references for row in rows)
        for name, metric in self.metrics.items():
            try:
                if name not in self._absent and (has_pairs or not metric.needs_references):
                    statistics[metric] = metric.compute(corpus)
            except Unreadable as reason:
                self._unread.setdefault(name, {})[task] = f"For {task}: {reason}"
            except Unavailable as reason:
                self._absent[name] = str(reason)
        labelled = np.array([row.labelled for row in rows])
        explained = np.array([bool(row.references) for row in rows])
        credits = self._credits(rows)
        looks = looks_at(results.folders.get(task))
        return Measured(
            corpus, self.protocol, credits, statistics, labelled, explained, results.withheld, looks
        )

    def _credits(self, rows: Sequence[Row]) -> dict[str, Array]:
        credits = {name: np.array([*map(rule, rows)], float) for name, rule in ACCURACIES.items()}
        free_text = {
            place: list(row.example.answers)
            for place, row in enumerate(rows)
            if row.task == "vcr" and not all(map(_NAMES_A_CHOICE.fullmatch, row.example.answers))
        }
        if self.protocol.nlxgpt_rules and free_text:
            model = self.get(BertScore, None, self.scoring.bertscore_model)
            scores = model([rows[place].said.answer for place in free_text], [*free_text.values()])
            for values in credits.values():
                values[list(free_text)] = np.array(scores) >= _NLXGPT_MATCH
        return credits

    def _explanation(self, row: Row) -> str:
        said = row.said
        if not self.protocol.nlxgpt_rules:
            return said.explanation
        if said.text and "because" not in said.text:
            return " ".join(said.text.split()[2:])
        return said.explanation.rpartition("because")[2]
