"""Rows to scores.json: every task's accuracies, and its filtered, unfiltered and scaled metrics."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from statistics import fmean, harmonic_mean
from typing import Any

import numpy as np

from ofax.common.files import read_versioned
from ofax.common.privacy import without_secrets
from ofax.errors import OfaxError
from ofax.evaluation import bertscore
from ofax.evaluation.answers import ACCURACIES, credit_under, majority_candidates
from ofax.evaluation.bootstrap import SAMPLES, estimate, interval, resample
from ofax.evaluation.calibration import NAMES
from ofax.evaluation.labels import label_figures
from ofax.evaluation.measure import Key, Measured, Scorer
from ofax.evaluation.metrics import Array
from ofax.evaluation.own import Examples
from ofax.evaluation.predictions import Row, decoding_of, pictures_in_train
from ofax.evaluation.protocols import (
    METRICS,
    NO_EXPLANATIONS,
    NO_REFERENCES,
    VIEWS,
    Protocol,
    Scoring,
    get_protocol,
    own_names,
)
from ofax.evaluation.slices import check_columns, slices
from ofax.evaluation.threshold import find_threshold, review
from ofax.tasks import rules_of

FORMAT_VERSION = 1
SCORES = "scores.json"


def by_task(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each task's rows, in the order of their ids, so that a file's order changes nothing."""
    tasks: dict[str, list[Row]] = {row.task: [] for row in rows}
    for row in sorted(rows, key=lambda row: row.id):
        tasks[row.task].append(row)
    return tasks


def image_groups(rows: Sequence[Row]) -> list[str]:
    """Each row's picture. Where a file does not say, the ids of two datasets do."""

    def implied(row: Row) -> str:
        if row.task == "vqax" and row.id.isdigit():
            return row.id[:-3]
        return row.id.partition("#")[0] if row.task == "esnlive" else row.id

    return [row.image or implied(row) for row in rows]


def arrange(
    values: Mapping[Key, Array], protocol: Protocol, summary: Callable[..., Any]
) -> dict[str, Any]:
    """The layout that estimates and intervals share."""
    accuracies = {name: summary(values.get(("accuracies", name))) for name in ACCURACIES}
    names = [*METRICS, *own_names(dict.fromkeys(name for view, name in values if view in VIEWS))]
    views = {view: {name: summary(values.get((view, name))) for name in names} for view in VIEWS}
    if ("calibration", "ece") in values:
        views["calibration"] = {name: summary(values["calibration", name]) for name in NAMES}
    return {"accuracy": accuracies[protocol.accuracy], "accuracies": accuracies, **views}


def without(values: dict[Key, Array], withheld: Mapping[str, str] | None) -> dict[Key, Array]:
    reasons = dict(withheld or {})
    if "accuracies" in reasons:
        reasons["calibration"] = reasons["accuracies"]

    def is_withheld(view: str, name: str) -> bool:
        is_own = view in VIEWS and name not in METRICS
        if is_own and reasons.get(view) in (NO_EXPLANATIONS, NO_REFERENCES):
            return view != "unfiltered" and "accuracies" in reasons
        return view in reasons

    return {key: array for key, array in values.items() if not is_withheld(*key)}


def method(scoring: Scoring, samples: int) -> dict[str, Any]:
    protocol = get_protocol(scoring.protocol)
    return {
        "accuracy": protocol.accuracy,
        "filter": protocol.filter,
        "tokens": "PTB" if protocol.ptb else "untokenised",
        "bertscore": bertscore.describe_model(scoring.bertscore_model),
        "bootstrap_samples": samples,
        **({"judge": without_secrets(scoring.judge)} if scoring.judge else {}),
    }


def read_scores(path: Path) -> dict[str, Any]:
    return read_versioned(path, FORMAT_VERSION)


def score(
    rows: Sequence[Row],
    scoring: Scoring,
    withheld: Mapping[str, str] | None = None,
    samples: int = SAMPLES,
    examples: Examples | None = None,
    folders: Mapping[str, Path] | None = None,
) -> dict[str, Any]:
    if not rows:
        raise OfaxError("There are no predictions to score. Check the file.")
    check_columns(rows, scoring.by)
    asks_for_decisions = scoring.by or scoring.target_accuracy or scoring.min_confidence is not None
    no_answers = (withheld or {}).get("accuracies")
    if asks_for_decisions and no_answers:
        raise OfaxError(f"{no_answers} So leave out --by, --target-accuracy and --min-confidence.")
    protocol = get_protocol(scoring.protocol)
    tasks = {}
    drawn = []
    with closing(Scorer(scoring, examples)) as scorer:
        for task, own in by_task(rows).items():
            measured = scorer.measure(own, (folders or {}).get(task))
            groups = image_groups(own)
            drawn.append(without(resample(measured.values, groups, samples, _seed(task)), withheld))
            measured.forget_thin_samples(drawn[-1], groups)
            tasks[task] = {
                "rows": int(measured.labelled.sum()),
                "unlabelled": int((~measured.labelled).sum()),
                "cut": sum(bool(row.cut) for row in own),
                "by_character": measured.by_character,
                "untaught_full_stops": _untaught_full_stops(own),
                "explained": int(measured.explained.sum()),
                "kept": int(measured.kept.sum()),
                "images": len(set(groups)),
                **pictures_in_train(own),
                "references_per_row": fmean(
                    [len(r.references) for r in own if r.references] or [0]
                ),
                "majority_ties": sum(len(majority_candidates(row)) > 1 for row in own),
                **arrange(drawn[-1], protocol, estimate),
                "intervals": arrange(drawn[-1], protocol, interval),
            }
            if not no_answers:
                tasks[task] |= _decisions(own, groups, measured, scoring)
            if protocol.name == "evil":
                tasks[task]["selection_score"] = _selection_score(tasks[task])
    result = {
        "format_version": FORMAT_VERSION,
        "protocol": protocol.name,
        "method": method(scoring, samples),
        "decoding": decoding_of(rows),
        "tasks": tasks,
        "missing": scorer.missing,
        "withheld": dict(withheld or {}),
    }
    if len(tasks) > 1:
        shared = [key for key in drawn[0] if all(key in values for values in drawn)]
        means = {key: np.mean([values[key] for values in drawn], axis=0) for key in shared}
        intervals = arrange(means, protocol, interval)
        result["combined"] = {**arrange(means, protocol, estimate), "intervals": intervals}
    return result


def _decisions(
    rows: Sequence[Row], groups: Sequence[str], measured: Measured, scoring: Scoring
) -> dict[str, Any]:
    """Where the model fails, and when a person should take over."""
    accuracy = get_protocol(scoring.protocol).accuracy
    labelled = list(itertools.compress(rows, measured.labelled))
    found = label_figures(labelled, credit_under(scoring.protocol))
    if scoring.by:
        found["by"] = {name: slices(rows, groups, measured, accuracy, name) for name in scoring.by}
    if scoring.target_accuracy is None and scoring.min_confidence is None:
        return found
    if not labelled or any(row.confidence is None for row in labelled):
        raise OfaxError(
            f"A threshold needs rows of {rows[0].task} that each have a right answer and a "
            "confidence from 0 to 1. Leave out --target-accuracy and --min-confidence."
        )
    confidence = np.array([row.confidence for row in labelled], float)
    credit = measured.accuracies[accuracy].counts[measured.labelled, 0]
    if scoring.target_accuracy is not None:
        pictures = list(itertools.compress(groups, measured.labelled))
        found["threshold"] = find_threshold(confidence, credit, pictures, scoring.target_accuracy)
    if scoring.min_confidence is not None:
        found["review"] = review(confidence, credit, scoring.min_confidence)
    return found


def _untaught_full_stops(rows: Sequence[Row]) -> int:
    """The rows with a reference that a model which says just what it was taught cannot match."""
    task = rules_of(rows[0].task)
    return sum(
        any(
            text.endswith(".") and not task.taught(text).endswith(".")
            for text in row.scored_references
        )
        for row in rows
    )


def _seed(task: str) -> int:
    """Tasks are resampled independently, and each in the same way whatever stands beside it."""
    return int.from_bytes(task.encode())


def _selection_score(task: Mapping[str, Any]) -> float | None:
    """e-ViL's single figure. It needs SPICE."""
    filtered = task["filtered"]
    n_grams = [filtered[name] for name in ("meteor", "rouge_l", "cider", "spice")]
    if None in (*n_grams, filtered["bertscore"], task["accuracy"]):
        return None
    quality = harmonic_mean([harmonic_mean(n_grams), max(filtered["bertscore"], 0)])
    return float(quality * task["accuracies"]["any"] / 100)
