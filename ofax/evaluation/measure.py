"""Runs the metrics over one task's rows, once, under one protocol."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ofax.evaluation import metrics
from ofax.evaluation.answers import ACCURACIES, credit_under
from ofax.evaluation.bertscore import BertScore, identity
from ofax.evaluation.bootstrap import forget_samples
from ofax.evaluation.calibration import calibration
from ofax.evaluation.java import Meteor, ptb_tokenize
from ofax.evaluation.judged import judged
from ofax.evaluation.metrics import Array, Statistic
from ofax.evaluation.own import Examples, own_values
from ofax.evaluation.predictions import Row
from ofax.evaluation.protocols import JUDGE, METRICS, NOT_ASKED, Scoring, get_protocol
from ofax.evaluation.row_scores import RowScores
from ofax.evaluation.scripts import needs_unicode_tokens, unicode_tokens
from ofax.evaluation.unavailable import Unavailable, Unreadable
from ofax.tasks import TASKS, rules_of

if TYPE_CHECKING:
    from ofax.judge import Judge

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
    labelled: NDArray[np.bool_]
    """The rows whose answer is scored."""
    explained: NDArray[np.bool_]
    """The rows that have a reference."""
    kept: NDArray[np.bool_]
    """Those of them that the protocol's filter keeps."""
    unfiltered: dict[str, Statistic]
    filtered: dict[str, Statistic]
    tokens: Tokens | None
    by_character: bool
    """The tokens are not the protocol's, which cannot divide these texts."""
    calibration: Mapping[str, Callable[[Array], Array]]
    right: NDArray[np.bool_]
    """The rows that the protocol's filter keeps, with a reference or without."""
    own: dict[str, Statistic]
    """The user's own metrics. They need no reference, and keep their own scale."""
    share_right: Statistic
    """What the scaled view multiplies by."""

    def values(self, weights: Array) -> dict[Key, Array]:
        """Every figure, from 0 to 100, for each row of `weights` [samples, rows]."""
        answered = weights * self.labelled
        share_right = self.share_right(answered)
        found = {("accuracies", name): s(answered) for name, s in self.accuracies.items()}
        found |= {("calibration", name): s(answered) for name, s in self.calibration.items()}
        for name, statistic in self.unfiltered.items():
            found["filtered", name] = self.filtered[name](weights * self.kept)
            found["unfiltered", name] = statistic(weights * self.explained)
            found["scaled", name] = found["unfiltered", name] * share_right
        found = {key: 100 * values for key, values in found.items()}
        for name, statistic in self.own.items():
            found["filtered", name] = statistic(weights * self.right)
            found["unfiltered", name] = statistic(weights)
            found["scaled", name] = found["unfiltered", name] * share_right
        return found

    def forget_thin_samples(self, drawn: Mapping[Key, Array], groups: Sequence[str]) -> None:
        """A view may rest on far fewer pictures than the task has."""
        views = {"accuracies": self.labelled, "calibration": self.labelled, "filtered": self.kept}
        views |= dict.fromkeys(("unfiltered", "scaled"), self.explained)
        for view, rows in views.items():
            keys = (key for key in drawn if key[0] == view and key[1] not in self.own)
            forget_samples(map(drawn.__getitem__, keys), itertools.compress(groups, rows))
        own = (drawn[key] for key in drawn if key[0] == "filtered" and key[1] in self.own)
        forget_samples(own, itertools.compress(groups, self.right))


class Scorer:
    """Holds the Java process and the BERTScore model, and why any metric could not run."""

    def __init__(self, scoring: Scoring, examples: Examples | None = None) -> None:
        self.protocol = get_protocol(scoring.protocol)
        self._bertscore_model = scoring.bertscore_model
        self._own = scoring.own
        self._judge_name = scoring.judge
        self._examples = examples
        self._kept = RowScores(None)
        self._absent = {m: NOT_ASKED for m in METRICS if m not in scoring.metrics}
        self._unread: dict[str, dict[str, str]] = defaultdict(dict)

    @property
    def missing(self) -> dict[str, str]:
        """Why each metric has no figure, for some tasks or for all."""
        partly = {
            name: " ".join(f"For {task}: {reason}" for task, reason in reasons.items())
            for name, reasons in self._unread.items()
        }
        return partly | self._absent

    @cached_property
    def _meteor(self) -> Meteor:
        return Meteor()

    @cached_property
    def _bertscore(self) -> BertScore:
        return BertScore(choice=self._bertscore_model)

    @cached_property
    def _judge(self) -> "Judge":
        from ofax.judge import Judge  # It imports torch, which scoring saved rows seldom needs.

        return Judge(str(self._judge_name))

    def close(self) -> None:
        if "_meteor" in vars(self):
            self._meteor.close()

    def measure(self, rows: Sequence[Row], folder: Path | None = None) -> Measured:
        """Of rows that are all of one task. An evaluation's `folder` keeps their slow scores."""
        self._kept = RowScores(folder)
        try:
            return self._measure(rows)
        finally:
            self._kept.save()

    def _measure(self, rows: Sequence[Row]) -> Measured:
        credits, task = self._credits(rows), rules_of(rows[0].task)
        texts = [task.as_scored(self._explanation(row)) for row in rows]
        references = [row.scored_references or [""] for row in rows]
        explained = np.array([bool(row.scored_references) for row in rows])
        every_reference = list(itertools.chain.from_iterable(references))
        own = task.name not in TASKS  # The published protocols' figures stay as they are.
        by_character = own and needs_unicode_tokens(every_reference)

        def attempt(names: Sequence[str], compute: Callable[..., T], *inputs: Any) -> T | None:
            try:
                return None if set(names) <= set(self._absent) else compute(*inputs)
            except Unreadable as reason:
                for name in names:
                    self._unread[name][task.name] = str(reason)
            except Unavailable as reason:
                self._absent = dict.fromkeys(names, str(reason)) | self._absent
            return None

        def english_only(compute: Callable[..., Statistic], *inputs: Any) -> Statistic:
            if by_character:
                raise Unreadable("it reads only English.")
            return compute(*inputs)

        def bertscore() -> Statistic:
            name = f"BERTScore:{identity(self._bertscore_model)}"
            if own:
                self._kept.get(f"{name}:reads", [every_reference], self._require_reading)
            pairs = list(zip(texts, references, strict=True))
            return metrics.mean(
                self._kept.get(name, pairs, lambda new: self._bertscore(*zip(*new, strict=True)))
            )

        found: dict[str, Statistic | None] = {}
        if tokens := attempt(_OF_TOKENS, self._tokens, texts, references, by_character):
            bleus = attempt(_BLEUS, metrics.bleu, *tokens) or []
            for order, (name, bleu) in enumerate(zip(_BLEUS, bleus, strict=False), 1):
                long_enough = attempt([name], metrics.require_words, tokens[1], order)
                found[name] = bleu if long_enough else None
            found["meteor"] = attempt(["meteor"], english_only, self._meteor_of, *tokens)
            found["rouge_l"] = attempt(["rouge_l"], metrics.rouge_l, *tokens)
            found["cider"] = attempt(["cider"], metrics.cider, *tokens, explained)
            found["spice"] = attempt(["spice"], english_only, metrics.spice, *tokens)
        found["bertscore"] = attempt(["bertscore"], bertscore)
        unfiltered = {name: s for name, s in found.items() if s and name not in self._absent}
        accuracies = {name: metrics.mean(values) for name, values in credits.items()}
        labelled = np.array([row.labelled for row in rows])
        right = credits[self.protocol.filter] > 0
        own_rows = own_values(self._own, rows, self._examples)
        own_means = {name: metrics.mean(values) for name, values in own_rows.items()}
        if self._judge_name:
            own_means[JUDGE] = judged(self._judge, rows, self._examples, self._kept)
        is_lenient = self.protocol.name == "lenient"
        every_row = Measured(
            accuracies=accuracies,
            labelled=labelled,
            explained=explained,
            kept=explained,
            unfiltered=unfiltered,
            filtered=unfiltered,
            tokens=tokens,
            by_character=by_character,
            calibration=calibration(rows, credit_under(self.protocol.name)),
            right=right,
            own=own_means,
            share_right=metrics.mean(right) if is_lenient else accuracies["any"],
        )
        return self.refilter(every_row, explained & right)

    def _meteor_of(self, texts: list[str], references: list[list[str]]) -> Statistic:
        pairs = list(zip(texts, references, strict=True))
        return metrics.meteor(
            self._kept.get(
                "METEOR", pairs, lambda new: [self._meteor.counts(*pair) for pair in new]
            )
        )

    def _require_reading(self, corpora: list[list[str]]) -> list[bool]:
        self._bertscore.require_reading(corpora[0])
        return [True]

    def refilter(self, measured: Measured, kept: NDArray[np.bool_]) -> Measured:
        """The same, with `kept` as the filtered view's rows. Only CIDEr must be computed anew."""
        filtered = dict(measured.filtered)
        if "cider" in filtered and measured.tokens and (kept != measured.kept).any():
            try:
                filtered["cider"] = metrics.cider(*measured.tokens, kept)
            except Unreadable:
                filtered["cider"] = metrics.mean(np.full(len(kept), np.nan))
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

    def _tokens(self, texts: list[str], references: list[list[str]], by_character: bool) -> Tokens:
        if by_character:
            return [*map(unicode_tokens, texts)], [[*map(unicode_tokens, r)] for r in references]
        if not self.protocol.ptb:
            return texts, references
        every_text = [*texts, *itertools.chain.from_iterable(references)]
        tokens = iter(self._kept.get("PTB tokens", every_text, ptb_tokenize))
        return [next(tokens) for _ in texts], [[next(tokens) for _ in row] for row in references]
