"""The paper's tables from a study's ratings, with intervals, agreement, and the metrics' worth.

A rating whose rater got the task wrong is dropped. A side's rating is the mean of its verdicts that
are not blank. Shortcomings and preferences are shares of all kept ratings.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

import numpy as np

from ofax.common.console import figure
from ofax.errors import OfaxError
from ofax.evaluation.bootstrap import SAMPLES, estimate, interval, resample
from ofax.evaluation.formats import RENDERERS, Table, with_interval
from ofax.evaluation.measure import Scorer
from ofax.evaluation.metrics import Array, Statistic, mean
from ofax.evaluation.predictions import Row
from ofax.evaluation.protocols import JUDGE, METRICS, Scoring
from ofax.evaluation.tables import describe_unavailable
from ofax.records import Example
from ofax.study.judge import following, judge_table
from ofax.study.protocol import SHORTCOMINGS, SIDES, VERDICTS, Rating, Ratings
from ofax.study.raters import AGREEMENT, describe_raters, is_among, rater_table

PREFERENCES = ("model", "neither", "reference", "blank")


def agreement(units: Sequence[Sequence[float]]) -> float | None:
    """Krippendorff's alpha for interval data: 1 is full agreement, and 0 is chance."""
    paired = [np.array(unit) for unit in units if len(unit) > 1]
    values = np.concatenate(paired) if paired else np.zeros(2)
    if not values.var():
        return None
    within = sum(len(unit) * unit.var(ddof=1) for unit in paired) / len(values)
    return float(1 - within / values.var(ddof=1))


def _verdicts(ratings: Sequence[Rating], side: str) -> dict[tuple[str, str], list[float]]:
    by_example = defaultdict(list)
    for rating in ratings:
        if verdict := rating.judgements[side].verdict:
            by_example[rating.task, rating.example].append(VERDICTS[verdict])
    return by_example


def _summary(ratings: Sequence[Rating]) -> dict[str, Any]:
    kept = [rating for rating in ratings if rating.answered_right]
    statistics: dict[tuple[str, str], Statistic] = {}
    for side in SIDES:
        judged = [rating.judgements[side] for rating in kept]
        counts = np.array(
            [[VERDICTS.get(j.verdict or "", 0), bool(j.verdict)] for j in judged], float
        )
        statistics[side, "rating"] = Statistic(counts, lambda sums: sums[:, 0] / sums[:, 1])
        statistics |= {
            (side, name): mean([name in j.shortcomings for j in judged]) for name in SHORTCOMINGS
        }
    statistics |= {
        ("preference", p): mean([(r.preference or "blank") == p for r in kept]) for p in PREFERENCES
    }
    pairs = [[rating.judgements[side].verdict for side in SIDES] for rating in kept]
    leads = [
        [VERDICTS[ours] - VERDICTS[theirs], 1] if ours and theirs else [0, 0]
        for ours, theirs in pairs
    ]
    statistics["difference", "rating"] = Statistic(
        np.array(leads, float), lambda sums: sums[:, 0] / sums[:, 1]
    )
    examples = [(rating.task, rating.example) for rating in kept]
    drawn = (
        resample(lambda w: {k: 100 * s(w) for k, s in statistics.items()}, examples, SAMPLES)
        if kept
        else {}
    )

    def arranged(summary: Any) -> dict[str, Any]:
        sides = {
            side: {
                "rating": summary(drawn.get((side, "rating"))),
                "shortcomings": {name: summary(drawn.get((side, name))) for name in SHORTCOMINGS},
            }
            for side in SIDES
        }
        return {
            **sides,
            "difference": summary(drawn.get(("difference", "rating"))),
            "preference": {p: summary(drawn.get(("preference", p))) for p in PREFERENCES},
        }

    return {
        "kept": len(kept),
        "total": len(ratings),
        "examples": len(set(examples)),
        "raters": len({rating.rater for rating in ratings}),
        **arranged(estimate),
        "intervals": arranged(interval),
        "agreement": agreement([unit for side in SIDES for unit in _verdicts(kept, side).values()]),
    }


def _beside_raters(
    ratings: Sequence[Rating], scorer: Scorer, answers: Mapping[tuple[str, str], str]
) -> tuple[Array, dict[str, Array]]:
    """Each example's mean rating of the model, and each metric's value for it."""
    kept = [rating for rating in ratings if rating.answered_right and rating.references]
    verdicts = _verdicts(kept, "model")
    texts = {(rating.task, rating.example): rating for rating in kept}
    human = np.array([fmean(values) for values in verdicts.values()])
    if len(set(human)) < 2:
        return human, {}
    rows = [
        Row(key[1], key[0], answers.get(key, ""), texts[key].explanation, {}, texts[key].references)
        for key in verdicts
    ]
    measured = scorer.measure(rows)
    statistics = measured.unfiltered | measured.own
    with np.errstate(invalid="ignore"):  # A judge has no figure for a row without a picture.
        return human, {name: each.formula(each.counts) for name, each in statistics.items()}


def _correlations(
    human: Array, values: Mapping[str, Array], own: Sequence[str]
) -> dict[str, float | None]:
    from scipy.stats import spearmanr

    return {
        name: float(spearmanr(values[name], human).statistic)
        if np.ptp(values.get(name, 0))
        else None
        for name in [*METRICS, *own]
        if name != JUDGE
    }


def score_study(
    gathered: Ratings,
    scoring: Scoring,
    excluded: Collection[str] = (),
    examples: Sequence[Example] = (),
) -> dict[str, Any]:
    """The figures at the top are over all tasks' ratings together. A judge needs `examples`."""
    if not (ratings := [rating for rating in gathered.rows if not is_among(rating, excluded)]):
        raise OfaxError(
            "Every rater is excluded." if gathered.rows else "There are no ratings yet."
        )
    times_rated = Counter((rating.rater, rating.task, rating.example) for rating in ratings)
    (rater, task, example), count = times_rated.most_common(1)[0]
    if count > 1:
        raise OfaxError(
            f"{rater} rated the {task} example {example} {count} times. Remove the repeated rows."
        )
    # A study holds only rows that the model answered rightly.
    answers = {(example.task, example.id): example.best_answer for example in examples}
    tasks, judged = {}, {}
    with closing(Scorer(scoring, lambda _: examples)) as scorer:
        for task in dict.fromkeys(rating.task for rating in ratings):
            own = [rating for rating in ratings if rating.task == task]
            human, values = _beside_raters(own, scorer, answers)
            if JUDGE in values:
                judged[task] = human, values
            tasks[task] = {
                **_summary(own),
                "metric_correlations": _correlations(human, values, scoring.own_names),
            }
    return {
        **_summary(ratings),
        "study": gathered.study,
        "names": dict(gathered.names),
        "against": gathered.names["reference"],
        "excluded_ratings": len(gathered.rows) - len(ratings),
        "tasks": tasks,
        "by_rater": describe_raters(gathered.rows, excluded),
        "missing": scorer.missing,
        **(
            {"judge": {"model": scoring.judge, "tasks": following(judged)}} if scoring.judge else {}
        ),
    }


def render_study(result: Mapping[str, Any], form: str = "text") -> str:
    rated, preferred, faults, tracked = [], [], [], []
    names = result["names"]
    overall = {"all": result} if len(result["tasks"]) > 1 else {}
    for task, found in [*result["tasks"].items(), *overall.items()]:
        bounds = found["intervals"]
        sides = [with_interval(found[side]["rating"], bounds[side]["rating"]) for side in SIDES]
        rated.append(
            [
                task,
                f"{found['kept']} of {found['total']}",
                *sides,
                with_interval(found["difference"], bounds["difference"], "+"),
                figure(found["agreement"], 2),
            ]
        )
        preferred.append(
            [
                task,
                *(
                    with_interval(found["preference"][p], bounds["preference"][p])
                    for p in PREFERENCES
                ),
            ]
        )
        for side in SIDES:
            pairs = zip(
                found[side]["shortcomings"].values(),
                bounds[side]["shortcomings"].values(),
                strict=True,
            )
            faults.append([task, names[side], *(with_interval(*pair) for pair in pairs)])
        if "metric_correlations" in found:
            tracked.append([task, *(figure(v, 2) for v in found["metric_correlations"].values())])
    tables = [
        Table(
            "Ratings",
            ["task", "kept", *map(names.get, SIDES), "paired difference", "agreement"],
            rated,
            1,
        ),
        Table(
            "Preferences, in percent",
            ["task", *(names.get(p, p) for p in PREFERENCES)],
            preferred,
            1,
        ),
        Table(
            "Shortcomings, in percent",
            ["task", "side", *(n.replace("_", " ") for n in SHORTCOMINGS)],
            faults,
            2,
        ),
        Table(
            f"Spearman's correlation with the ratings of {names['model']}, protocol ofax",
            [
                "task",
                *(
                    METRICS.get(name, name)
                    for name in next(iter(result["tasks"].values()))["metric_correlations"]
                ),
            ],
            tracked,
            1,
        ),
    ]
    if "judge" in result:
        tables.append(judge_table(result["judge"]["model"], result["judge"]["tasks"]))
    tables.append(rater_table(result["by_rater"], most=30))
    notes = ["Intervals are 95%, from resampling examples. Agreement is Krippendorff's alpha."]
    notes.append("Agreement needs two raters of one item, and a correlation values that vary.")
    notes.append(
        f"The paired difference is {names['model']} less {names['reference']}, within each rating."
    )
    notes.append(AGREEMENT)
    if result["excluded_ratings"]:
        notes.append(f"{result['excluded_ratings']:,} ratings by excluded raters are left out.")
    return RENDERERS[form](tables, notes + describe_unavailable(result["missing"]))
