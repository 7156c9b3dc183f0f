"""What each sampled output earns."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pycocoevalcap.cider import cider_scorer

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import without_images
from ofax.common.console import progress
from ofax.errors import OfaxError
from ofax.evaluation.metrics.base import Unavailable
from ofax.evaluation.metrics.bertscore import BertScore
from ofax.evaluation.metrics.boxes import match
from ofax.evaluation.metrics.tokens import unicode_tokens
from ofax.predict.judge import Judge
from ofax.records import Example, Prediction
from ofax.tasks import get_task
from ofax.tasks.sameness import told_apart_by_case
from trainer.distributed.ranks import Ranks
from trainer.objectives.reward.settings import RewardSettings
from trainer.settings.config import TrainConfig

Said = Sequence[tuple[Example, Prediction]]
Reward = Callable[[Said], Sequence[float | None]]
"""None where it cannot judge, as for a row without references."""

_END = "<end>"


def open_rewards(
    settings: RewardSettings, config: TrainConfig, train: Mapping[str, ShardDataset], ranks: Ranks
) -> dict[str, Reward]:
    """Every rank calls it."""

    def opened(name: str) -> Reward:
        if name == "accuracy":
            return Accuracy(ranks.on_first(lambda: _told_apart(train)))
        if name == "cider":
            return ranks.on_first(lambda: Cider.of(train))
        if name == "bertscore":
            return _bertscore(config, train, ranks)
        if name == "pointing":
            return _pointing(train)
        if name == "judge":
            judge = Judge(str(settings.judge))
            return lambda said: [rating and rating / 100 for rating in judge(said)]
        own = config.functions[name]
        return lambda said: list(itertools.starmap(own, said))

    return {name: opened(name) for name in settings.weights()}


@dataclass(frozen=True)
class Accuracy:
    told_apart: Mapping[str, frozenset[str]]
    """Of each task, the answers whose letter case counts."""

    def __call__(self, said: Said) -> list[float | None]:
        return [
            get_task(e.task).credit(p.answer, e, self.told_apart.get(e.task, ())) for e, p in said
        ]


def _told_apart(train: Mapping[str, ShardDataset]) -> dict[str, frozenset[str]]:
    return {
        task: told_apart_by_case(a for example in without_images(rows) for a in example.answers)
        for task, rows in train.items()
        if not get_task(task).published
    }


def references(example: Example) -> list[str]:
    """People's alone. What a labeller wrote is never a reference."""
    task = get_task(example.task)
    return list(filter(None, (task.as_scored(task.taught(e)) for e in example.explanations)))


class Cider:
    """CIDEr-D from 0 to 10, with each task's word weights from its whole training split.

    A text's end counts as a word. Otherwise "a man is riding a" would beat a whole sentence.
    """

    def __init__(self, tasks: Mapping[str, Iterable[Example]]) -> None:
        self._weights: dict[str, tuple[Counter[tuple[str, ...]], int]] = {}
        for task, examples in tasks.items():
            counts, rows = Counter[tuple[str, ...]](), 0
            for texts in filter(None, map(references, examples)):
                rows += 1
                counts.update({n for text in texts for n in cider_scorer.precook(_words(text))})
            # To CIDEr, a phrase that was seen once is as rare as one that never was.
            self._weights[task] = Counter({n: c for n, c in counts.items() if c > 1}), rows
        if all(rows < 2 for _, rows in self._weights.values()):
            raise OfaxError("--reward cider needs training rows with explanations. Leave it out.")

    @classmethod
    def of(cls, train: Mapping[str, ShardDataset]) -> "Cider":
        return cls(
            {
                task: progress(f"{task}: counting words", iterable=without_images(d), leave=False)
                for task, d in train.items()
            }
        )

    def __call__(self, said: Said) -> list[float | None]:
        return list(itertools.starmap(self._score, said))

    def _score(self, example: Example, prediction: Prediction) -> float | None:
        if not (texts := references(example)):
            return None
        text = _words(prediction.explanation, ended=not prediction.cut)
        scorer = _FixedWeights(text, list(map(_words, texts)))
        scorer.document_frequency, scorer.rows = self._weights[example.task]
        return float(scorer.compute_cider()[0])


class _FixedWeights(cider_scorer.CiderScorer):
    """The library would take the number of rows from those that it is scoring."""

    ref_len = property(lambda self: math.log(self.rows), lambda _self, _value: None)


def _words(text: str, *, ended: bool = True) -> str:
    return f"{unicode_tokens(text)} {_END if ended else ''}"


def _pointing(train: Mapping[str, ShardDataset]) -> Reward:
    if not any(dataset.manifest.has_evidence for dataset in train.values()):
        raise OfaxError("--reward pointing needs training rows with evidence. Leave it out.")

    def earned(example: Example, said: Prediction) -> float | None:
        """A broken box counts as an extra one. Or breaking it would be safer than a guess."""
        if example.evidence is None:
            return None
        matched = match(said.evidence, example.evidence)
        return matched._replace(predicted=matched.predicted + (said.broken_boxes or 0)).pointing

    return lambda said: list(itertools.starmap(earned, said))


def _bertscore(config: TrainConfig, train: Mapping[str, ShardDataset], ranks: Ranks) -> Reward:
    try:
        scorer = BertScore(ranks.device, config.bertscore_model)
        for task in (task for task in train if not get_task(task).published):
            some = itertools.islice(without_images(train[task]), 1000)
            scorer.require_reading(text for example in some for text in references(example))
    except Unavailable as reason:
        raise OfaxError(f"--reward bertscore cannot run. {reason}") from None

    def reward(said: Said) -> list[float | None]:
        truths = [references(example) for example, _ in said]
        scores = scorer([prediction.explanation for _, prediction in said], truths)
        return [score if texts else None for score, texts in zip(scores, truths, strict=True)]

    return reward
