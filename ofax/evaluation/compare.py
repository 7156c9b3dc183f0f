"""Paired differences between two systems: the same rows, resampled in the same way."""

from collections.abc import Sequence

import numpy as np

from ofax.errors import OfaxError
from ofax.evaluation.folder import FORMAT_VERSION
from ofax.evaluation.measure import Key, Measured, Scorer, guess_of
from ofax.evaluation.reading.matching import in_common
from ofax.evaluation.reporting.comparison import describe_gaps
from ofax.evaluation.reporting.notes import LENIENCY
from ofax.evaluation.rows import Results, by_task, decoding_of, flattering
from ofax.evaluation.score import stacked
from ofax.evaluation.settings import Scoring
from ofax.evaluation.statistics import Array
from ofax.evaluation.statistics.bootstrap import SAMPLES, draw, estimate, interval
from ofax.results import Comparison, Difference, TaskComparison

_ONE_SEED = (
    "For a side with one run, the intervals count the choice of rows, and not the spread between "
    "seeds, which can be larger. To count it, give each side several runs, as in A1,A2,A3 B1,B2,B3."
)


def compare(first: Sequence[Results], second: Sequence[Results], scoring: Scoring) -> Comparison:
    """Each side is one system's runs. A difference is the second's mean less the first's."""
    runs = [*first, *second]
    tasks = {}
    warnings = []
    with Scorer(scoring, runs) as scorer:
        for task in by_task(runs[0].rows):
            held = [by_task(run.rows).get(task, []) for run in runs]
            common = in_common(held)
            if len(common[0]) < max(map(len, held)):
                warnings.append(
                    f"The files hold different rows of {task}. Only the {len(common[0]):,} in all "
                    "of them are compared."
                )
            if common[0]:
                measured = list(map(scorer.measure, common, runs))
                tasks[task] = _compare_task(measured, len(first), scorer)
    if not tasks:
        raise OfaxError(
            "The files have no row in common. Compare results on the same split, with pictures "
            "in the same folders, and give a table its --task."
        )
    before, after = (decoding_of(r for run in side for r in run.rows) for side in (first, second))
    if before != after:
        warnings.append(
            f"The two were decoded differently: the first with {before or 'greedy decoding'}, the "
            f"second with {after or 'greedy decoding'}. The difference includes that."
        )
    if any(map(describe_gaps, tasks.values())):
        warnings.append(LENIENCY)
    return {
        "format_version": FORMAT_VERSION,
        "protocol": scorer.protocol.name,
        "method": scorer.method(SAMPLES),
        "decoding": {"first": before, "second": after},
        "seeds": {"first": len(first), "second": len(second)},
        "tasks": tasks,
        "missing": scorer.missing,
        "withheld": {view: reason for run in runs for view, reason in run.withheld.items()},
        "warnings": warnings,
        "notes": [_ONE_SEED] if min(len(first), len(second)) == 1 else [],
    }


def _compare_task(runs: Sequence[Measured], firsts: int, scorer: Scorer) -> TaskComparison:
    """The first side's runs come first."""
    both_right = np.all([run.passed & run.explained for run in runs], axis=0)
    all_passed = np.all([run.passed for run in runs], axis=0)
    groups = [row.group for row in runs[0].corpus.rows]
    drawn: list[dict[Key, Array]] = []
    for run in runs:
        estimators = run.estimators()
        for metric, estimator in run.view(all_passed).items():
            if ("filtered", metric.name) in estimators:
                estimators["both_right", metric.name] = estimator
        drawn.append(draw(estimators, groups, SAMPLES, side=int(len(drawn) >= firsts)))
    shared = stacked(drawn)

    def difference(key: Key) -> Difference:
        if key not in shared:
            return {"first": None, "second": None, "difference": None, "interval": None}
        is_bounded = key[0] == "accuracies" or scorer.metrics[key[1]].is_percentage
        first = _over_seeds(shared[key][:firsts], 0, is_bounded=is_bounded)
        second = _over_seeds(shared[key][firsts:], 1, is_bounded=is_bounded)
        return {
            "first": estimate(first),
            "second": estimate(second),
            "difference": estimate(second - first),
            "interval": interval(second - first),
        }

    def view(name: str) -> dict[str, Difference]:
        return {metric: difference((name, metric)) for metric in scorer.metrics}

    return {
        "rows": int(runs[0].labelled.sum()),
        "rows_both_right": int(both_right.sum()),
        "guess": {"first": guess_of(runs[:firsts]), "second": guess_of(runs[firsts:])},
        **max((flattering(run.corpus.rows) for run in runs), key=len),
        "accuracy": difference(("accuracies", scorer.protocol.accuracy)),
        "soft_accuracy": difference(("accuracies", "soft")),
        "lenient_accuracy": difference(("accuracies", "lenient")),
        "filtered": view("filtered"),
        "unfiltered": view("unfiltered"),
        "scaled": view("scaled"),
        "both_right": view("both_right"),
    }


def _over_seeds(runs: Array, seed: int, *, is_bounded: bool) -> Array:
    """The runs' mean, on the rows and on each resampling of them.

    Each resampling also gets an error of that mean, from Student's t. Resampling the few seeds
    themselves would give far too narrow an interval.
    """
    means = runs.mean(0)
    if len(runs) > 1:
        error = runs[:, 0].std(ddof=1) / len(runs) ** 0.5
        means[1:] += error * np.random.default_rng(seed).standard_t(len(runs) - 1, len(means) - 1)
    return means.clip(0, 100) if is_bounded else means  # The tails of t pass any bound.
