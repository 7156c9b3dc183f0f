"""Runs the metrics over one task's rows, once, under one protocol."""

import itertools
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from ofax.evaluation import metrics
from ofax.evaluation.answers import ACCURACIES
from ofax.evaluation.bertscore import BertScore
from ofax.evaluation.java import Meteor, one_line, ptb_tokenize
from ofax.evaluation.metrics import Array, Statistic
from ofax.evaluation.predictions import Row
from ofax.evaluation.protocols import METRICS, Protocol
from ofax.evaluation.unavailable import Unavailable
from ofax.tasks.base import strip_boxes

T = TypeVar("T")
_BLEUS = ("bleu1", "bleu2", "bleu3", "bleu4")
_OF_TOKENS = (*_BLEUS, "meteor", "rouge_l", "cider", "spice")
_NLXGPT_MATCH = 0.92

Tokens = tuple[list[str], list[list[str]]]
Key = tuple[str, str]
"""A view, or "accuracies", and a name within it."""


@dataclass(frozen=True)
class Measured:
    accuracies: dict[str, Statistic]
    explained: NDArray[np.bool_]
    """The rows that have a reference."""
    kept: NDArray[np.bool_]
    """Those of them that the protocol's filter keeps."""
    unfiltered: dict[str, Statistic]
    filtered: dict[str, Statistic]
    tokens: Tokens | None

    def values(self, weights: Array) -> dict[Key, Array]:
        """Every figure, from 0 to 100, for each row of `weights` [samples, rows]."""
        found = {("accuracies", name): s(weights) for name, s in self.accuracies.items()}
        for name, statistic in self.unfiltered.items():
            found["filtered", name] = self.filtered[name](weights * self.kept)
            found["unfiltered", name] = statistic(weights * self.explained)
            found["scaled", name] = found["unfiltered", name] * found["accuracies", "any"]
        return {key: 100 * values for key, values in found.items()}


class Scorer:
    """Holds the Java process and the BERTScore model, and why any metric could not run."""

    def __init__(self, protocol: Protocol, wanted: Collection[str] = METRICS) -> None:
        self.protocol = protocol
        self.missing = {name: "It was not asked for." for name in METRICS if name not in wanted}

    @cached_property
    def _meteor(self) -> Meteor:
        return Meteor()

    @cached_property
    def _bertscore(self) -> BertScore:
        return BertScore()

    def close(self) -> None:
        if "_meteor" in vars(self):
            self._meteor.close()

    def _attempt(self, names: Sequence[str], compute: Callable[[], T]) -> T | None:
        if all(name in self.missing for name in names):
            return None
        try:
            return compute()
        except Unavailable as reason:
            self.missing = dict.fromkeys(names, str(reason)) | self.missing
            return None

    def measure(self, rows: Sequence[Row]) -> Measured:
        credits = self._credits(rows)
        explained = np.array([bool(row.references) for row in rows])
        texts = [one_line(strip_boxes(self._explanation(row))) for row in rows]
        references = [[one_line(strip_boxes(r)) for r in row.references] or [""] for row in rows]

        found: dict[str, Statistic | None] = {}
        if tokens := self._attempt(_OF_TOKENS, lambda: self._tokens(texts, references)):
            found |= zip(
                _BLEUS, self._attempt(_BLEUS, lambda: metrics.bleu(*tokens)) or (), strict=False
            )
            found["meteor"] = self._attempt(
                ["meteor"], lambda: metrics.meteor(self._meteor, *tokens)
            )
            found["rouge_l"] = self._attempt(["rouge_l"], lambda: metrics.rouge_l(*tokens))
            found["cider"] = self._attempt(["cider"], lambda: metrics.cider(*tokens, explained))
            found["spice"] = self._attempt(["spice"], lambda: metrics.spice(*tokens))
        found["bertscore"] = self._attempt(
            ["bertscore"], lambda: metrics.mean(self._bertscore(texts, references))
        )
        unfiltered = {name: s for name, s in found.items() if s and name not in self.missing}
        accuracies = {name: metrics.mean(values) for name, values in credits.items()}
        every_row = Measured(accuracies, explained, explained, unfiltered, unfiltered, tokens)
        return self.refilter(every_row, explained & (credits[self.protocol.filter] > 0))

    def refilter(self, measured: Measured, kept: NDArray[np.bool_]) -> Measured:
        """The same, with `kept` as the filtered view's rows. Only CIDEr must be computed anew."""
        filtered = dict(measured.filtered)
        if "cider" in filtered and measured.tokens and (kept != measured.kept).any():
            filtered["cider"] = metrics.cider(*measured.tokens, kept)
        return replace(measured, kept=kept, filtered=filtered)

    def _credits(self, rows: Sequence[Row]) -> dict[str, Array]:
        credits = {name: np.array([*map(rule, rows)], float) for name, rule in ACCURACIES.items()}
        free_text = [
            index
            for index, row in enumerate(rows)
            if row.task == "vcr" and not all(re.fullmatch(r"answer\d", a) for a in row.gold_answers)
        ]
        if self.protocol.nlxgpt_rules and free_text:
            answers = [rows[index].answer for index in free_text]
            scores = self._bertscore(
                answers, [list(rows[index].gold_answers) for index in free_text]
            )
            for values in credits.values():
                values[free_text] = np.array(scores) >= _NLXGPT_MATCH
        return credits

    def _explanation(self, row: Row) -> str:
        if not self.protocol.nlxgpt_rules:
            return row.explanation
        if row.text is not None and "because" not in row.text:
            return " ".join(row.text.split()[2:])
        return row.explanation.rpartition("because")[2]

    def _tokens(self, texts: list[str], references: list[list[str]]) -> Tokens:
        if not self.protocol.ptb:
            return texts, references
        tokens = iter(ptb_tokenize([*texts, *itertools.chain.from_iterable(references)]))
        return [next(tokens) for _ in texts], [[next(tokens) for _ in row] for row in references]
