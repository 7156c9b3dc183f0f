"""The paper's tables from a study's ratings, with intervals, agreement, and the metrics' worth.

A rating whose rater got the task wrong is dropped. A side's rating is the mean of its verdicts that
are not blank. Shortcomings and preferences are shares of all kept ratings.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ofax.common.console import figure, with_interval
from ofax.errors import OfaxError
from ofax.evaluation.measure import Scorer
from ofax.evaluation.metrics.judge import JUDGE
from ofax.evaluation.reporting.formats import RENDERERS, Table, label
from ofax.evaluation.reporting.notes import describe_unavailable
from ofax.evaluation.rows import Results, Row
from ofax.evaluation.settings import Scoring
from ofax.evaluation.statistics import Array, Statistic, mean
from ofax.evaluation.statistics.bootstrap import SAMPLES, estimate, interval, resample
from ofax.records import Example, Prediction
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
        worth = [VERDICTS.get(j.verdict or "", 0) for j in judged]
        statistics[side, "rating"] = mean(worth, counted=[bool(j.verdict) for j in judged])
        statistics |= {
            (side, name): mean([name in j.shortcomings for j in judged]) for name in SHORTCOMINGS
        }
    statistics |= {
        ("preference", p): mean([(r.preference or "blank") == p for r in kept]) for p in PREFERENCES
    }
    pairs = [[rating.judgements[side].verdict for side in SIDES] for rating in kept]
    leads = [VERDICTS[ours] - VERDICTS[theirs] if ours and theirs else 0 for ours, theirs in pairs]
    statistics["difference", "rating"] = mean(leads, counted=list(map(all, pairs)))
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
        "ahead": _side_ahead(interval(drawn.get(("difference", "rating")))),
        "agreement": agreement([unit for side in SIDES for unit in _verdicts(kept, side).values()]),
    }


def _side_ahead(bounds: Sequence[float] | None) -> str | None:
    """An interval that is printed as ending at 0.0 shows no lead."""
    if bounds is None:
        return None
    low, high = (round(bound, 1) for bound in bounds)
    if low > 0:
        return "model"
    return "reference" if high < 0 else None


def _who_is_ahead(tasks: Mapping[str, Any], names: Mapping[str, str]) -> str:
    sentences = []
    for task, found in tasks.items():
        where = "Over all tasks" if task == "all" else f"On {task}"
        if found["ahead"]:
            (other,) = set(SIDES) - {found["ahead"]}
            sentences.append(f"{where}, {names[found['ahead']]} is ahead of {names[other]}.")
        else:
            sentences.append(f"{where}, neither side is shown to be ahead.")
    return " ".join(sentences)


def _beside_raters(
    ratings: Sequence[Rating], scorer: Scorer, examples: Sequence[Example]
) -> tuple[Array, dict[str, Array]]:
    """Each example's mean rating of the model, and each metric's value for it."""
    kept = [rating for rating in ratings if rating.answered_right and rating.references]
    verdicts = _verdicts(kept, "model")
    texts = {(rating.task, rating.example): rating for rating in kept}
    human = np.array([fmean(values) for values in verdicts.values()])
    if len(set(human)) < 2:
        return human, {}
    # A study holds only rows that the model answered rightly.
    examples = [example for example in examples if example.task == ratings[0].task]
    answers = {example.id: example.best_answer for example in examples}
    rows = []
    for task, key in verdicts:
        example = Example(key, task, "", explanations=texts[task, key].references)
        rows.append(
            Row(example, Prediction(key, answers.get(key, ""), texts[task, key].explanation))
        )
    statistics = scorer.measure(rows, Results(rows, examples=lambda _: examples)).statistics
    with np.errstate(invalid="ignore"):  # A judge has no figure for a row without a picture.
        return human, {m.name: each.formula(each.counts) for m, each in statistics.items()}


def _correlation(human: Array, values: Array | None) -> float | None:
    from scipy.stats import spearmanr

    return (
        float(spearmanr(values, human).statistic) if values is not None and np.ptp(values) else None
    )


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
    tasks, judged = {}, {}
    with Scorer(scoring) as scorer:
        for task in dict.fromkeys(rating.task for rating in ratings):
            own = [rating for rating in ratings if rating.task == task]
            human, values = _beside_raters(own, scorer, examples)
            if JUDGE in values:
                judged[task] = human, values
            correlations = {
                n: _correlation(human, values.get(n)) for n in scorer.metrics if n != JUDGE
            }
            tasks[task] = {**_summary(own), "metric_correlations": correlations}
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
    names = result["names"]
    tasks = result["tasks"] | ({"all": result} if len(result["tasks"]) > 1 else {})
    tables = [make(tasks, names) for make in (_ratings, _preferences, _shortcomings)]
    tables.append(_correlations(result["tasks"], names))
    if "judge" in result:
        tables.append(judge_table(result["judge"]["model"], result["judge"]["tasks"]))
    tables.append(rater_table(result["by_rater"], most=30))
    notes = [
        "Intervals are 95%, from resampling examples. Agreement is Krippendorff's alpha.",
        "Agreement needs two raters of one item, and a correlation values that vary.",
        f"The paired difference is {names['model']} less {names['reference']}, within each rating.",
        AGREEMENT,
    ]
    if result["excluded_ratings"]:
        notes.append(f"{result['excluded_ratings']:,} ratings by excluded raters are left out.")
    notes += describe_unavailable(result["missing"])
    return RENDERERS[form](tables, notes, _who_is_ahead(tasks, names))


def _ratings(tasks: Mapping[str, Any], names: Mapping[str, str]) -> Table:
    rows = []
    for task, found in tasks.items():
        bounds = found["intervals"]
        sides = (with_interval(found[side]["rating"], bounds[side]["rating"]) for side in SIDES)
        lead = with_interval(found["difference"], bounds["difference"], "+")
        kept = f"{found['kept']} of {found['total']}"
        rows.append([task, kept, *sides, lead, figure(found["agreement"], 2)])
    header = ["task", "kept", *(names[side] for side in SIDES), "paired difference", "agreement"]
    return Table("Ratings", header, rows)


def _preferences(tasks: Mapping[str, Any], names: Mapping[str, str]) -> Table:
    rows = [
        [task, *_cells(found, found["intervals"], "preference")] for task, found in tasks.items()
    ]
    return Table("Preferences, in percent", ["task", *(names.get(p, p) for p in PREFERENCES)], rows)


def _shortcomings(tasks: Mapping[str, Any], names: Mapping[str, str]) -> Table:
    rows = [
        [task, names[side], *_cells(found[side], found["intervals"][side], "shortcomings")]
        for task, found in tasks.items()
        for side in SIDES
    ]
    header = ["task", "side", *(name.replace("_", " ") for name in SHORTCOMINGS)]
    return Table("Shortcomings, in percent", header, rows, 2)


def _cells(found: Mapping[str, Any], bounds: Mapping[str, Any], part: str) -> list[str]:
    return list(map(with_interval, found[part].values(), bounds[part].values()))


def _correlations(tasks: Mapping[str, Any], names: Mapping[str, str]) -> Table:
    rows = []
    for task, found in tasks.items():
        rows.append([task, *(figure(value, 2) for value in found["metric_correlations"].values())])
    caption = f"Spearman's correlation with the ratings of {names['model']}, protocol ofax"
    return Table(caption, ["task", *map(label, found["metric_correlations"])], rows)
