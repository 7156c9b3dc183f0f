"""A paper's table: any number of systems, each as its mean and spread over seeds."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev

import numpy as np

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.evaluation.measure import Key, Measured, Scorer, guess_of
from ofax.evaluation.reading.matching import in_common
from ofax.evaluation.reporting.notes import describe_unavailable
from ofax.evaluation.rows import Results, by_task, decoding_of, flattering
from ofax.evaluation.score import arrange
from ofax.evaluation.settings import Scoring
from ofax.evaluation.statistics import Array
from ofax.results import Flattering, Spread, Systems, SystemScores


def summarise_systems(systems: Mapping[str, Sequence[Results]], scoring: Scoring) -> Systems:
    """Each task is scored on the rows that all of its runs hold."""
    summary: Systems = {name: {} for name in systems}
    runs = [(name, run, by_task(run.rows)) for name, own in systems.items() for run in own]
    with Scorer(scoring, [run for _, run, _ in runs]) as scorer:
        for task in dict.fromkeys(task for *_, tasks in runs for task in tasks):
            having = [(name, run, tasks[task]) for name, run, tasks in runs if task in tasks]
            common = in_common([rows for *_, rows in having])
            if not common[0]:
                raise OfaxError(f"The runs have no row of {task} in common. Evaluate one split.")
            measured: dict[str, list[Measured]] = {}
            for (name, run, _), rows in zip(having, common, strict=True):
                measured.setdefault(name, []).append(scorer.measure(rows, run))
            shared = max(map(flattering, common), key=len)
            same_rows = all(len(rows) == len(common[0]) for *_, rows in having)
            for name, own in measured.items():
                summary[name][task] = _over_runs(name, own, scorer, shared, same_rows=same_rows)
    for note in describe_unavailable(scorer.missing, scorer.protocol.name):
        log.warning(note)
    return summary


def _over_runs(
    name: str, runs: Sequence[Measured], scorer: Scorer, shared: Flattering, *, same_rows: bool
) -> SystemScores:
    rows = runs[0].corpus.rows
    if len({decoding_of(run.corpus.rows) for run in runs}) > 1:
        raise OfaxError(
            f"The runs of {name} were decoded in different ways on {rows[0].task}, so they are "
            "not repeats of one system. Give each way a name of its own."
        )
    values: dict[Key, Array] = {}
    for run in runs:
        for key, estimator in run.estimators().items():
            values[key] = np.append(values.get(key, []), estimator(np.ones((1, len(rows)))))
    scores: SystemScores = {
        **arrange(values, scorer, _spread),
        "protocol": scorer.protocol.name,
        "decoding": decoding_of(rows),
        "rows": int(runs[0].labelled.sum()),
        "guess": guess_of(runs),
        "same_rows": same_rows,
        "untuned": scorer.for_untuned,
        "judge": scorer.method(0).get("judge", ""),
        **shared,
    }
    if not scores["judge"]:
        del scores["judge"]
    return scores


def _spread(runs: Array | None) -> Spread:
    """The sd is the sample's, so one run has none."""
    values = [] if runs is None else runs[~np.isnan(runs)].tolist()
    return {
        "mean": fmean(values) if values else None,
        "sd": stdev(values) if len(values) > 1 else None,
        "runs": len(values),
    }
