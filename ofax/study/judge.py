"""How well a judge follows the raters, on the rated rows that have a picture."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ofax.common.console import with_interval
from ofax.evaluation.metrics.judge import JUDGE
from ofax.evaluation.reporting.formats import Table
from ofax.evaluation.reporting.notes import describe_judge
from ofax.evaluation.statistics import Array
from ofax.evaluation.statistics.bootstrap import SAMPLES, estimate, interval, resample

_COLUMNS = {JUDGE: "judge", "bertscore": "BERTScore", "both": "their mean rank"}


def following(tasks: Mapping[str, tuple[Array, Mapping[str, Array]]]) -> dict[str, Any]:
    """Spearman's correlation, given each task's mean ratings and each metric's values.

    Tasks are never pooled: their names alone would predict the ratings.
    """
    drawn = {task: _resampled(*own, seed) for seed, (task, own) in enumerate(tasks.items())}
    if len(drawn) > 1:
        shared = [name for name in _COLUMNS if all(name in each for each in drawn.values())]
        drawn["mean"] = {n: np.mean([each[n] for each in drawn.values()], axis=0) for n in shared}
    rows = {task: int(np.isfinite(values[JUDGE]).sum()) for task, (_, values) in tasks.items()}
    return {
        task: {
            "rows": rows.get(task, sum(rows.values())),
            **{name: estimate(own.get(name)) for name in _COLUMNS},
            "intervals": {name: interval(own.get(name)) for name in _COLUMNS},
        }
        for task, own in drawn.items()
    }


def _resampled(human: Array, values: Mapping[str, Array], seed: int) -> dict[str, Array]:
    from scipy.stats import rankdata

    seen = np.isfinite(values[JUDGE])
    human, own = human[seen], {name: values[name][seen] for name in _COLUMNS if name in values}
    if "bertscore" in own:
        own["both"] = rankdata(own[JUDGE]) + rankdata(own["bertscore"])

    def spearman(metric: Array, counts: Array) -> float:
        ranks = [rankdata(np.repeat(side, counts.astype(int))) for side in (metric, human)]
        return float(np.corrcoef(ranks)[0, 1]) if all(map(np.ptp, ranks)) else np.nan

    def of_samples(weights: Array) -> dict[str, Array]:
        return {n: np.array([spearman(v, counts) for counts in weights]) for n, v in own.items()}

    return resample(of_samples, range(len(human)), SAMPLES, seed)


def judge_table(judge: str, found: Mapping[str, Any]) -> Table:
    rows = [
        [
            task,
            str(own["rows"]),
            *(with_interval(own[name], own["intervals"][name], "", ".2f") for name in _COLUMNS),
        ]
        for task, own in found.items()
    ]
    caption = f"Spearman's correlation with the ratings, by the pictures. {describe_judge(judge)}"
    return Table(caption, ["task", "rows", *_COLUMNS.values()], rows, 1)
