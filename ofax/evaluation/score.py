"""Rows to scores: every task's accuracies, and its filtered, unfiltered and scaled metrics."""

import itertools
from collections.abc import Callable, Mapping
from statistics import fmean, harmonic_mean
from typing import TypeVar

import numpy as np

from ofax.errors import OfaxError
from ofax.evaluation.answers import ACCURACIES, majority_candidates
from ofax.evaluation.folder import FORMAT_VERSION, limit_of
from ofax.evaluation.measure import Key, Measured, Scorer, guess_of
from ofax.evaluation.metrics.boxes import BOXES_FOUND, POINTING
from ofax.evaluation.metrics.tokens import goes_by_character
from ofax.evaluation.rows import Results, Row, by_task, decoding_of, flattering, templates
from ofax.evaluation.settings import NO_DECISIONS, Deciding, Scoring
from ofax.evaluation.statistics import Array
from ofax.evaluation.statistics.bootstrap import SAMPLES, draw, estimate, interval
from ofax.evaluation.statistics.floor import against_a_fixed_box
from ofax.evaluation.statistics.labels import label_figures
from ofax.evaluation.statistics.slices import check_columns, places_by_value, slices
from ofax.evaluation.statistics.threshold import find_threshold, review
from ofax.results import Boxes, Decisions, Estimates, Figures, Scores, TaskScores
from ofax.tasks.choices import choices_named
from ofax.tasks.sameness import words_of

T = TypeVar("T")


def arrange(
    drawn: Mapping[Key, Array], scorer: Scorer, summary: Callable[[Array | None], T]
) -> Figures[T]:
    def view(name: str) -> dict[str, T]:
        return {metric: summary(drawn.get((name, metric))) for metric in scorer.metrics}

    accuracies = {name: summary(drawn.get(("accuracies", name))) for name in ACCURACIES}
    figures: Figures[T] = {
        "accuracy": accuracies[scorer.protocol.accuracy],
        "accuracies": accuracies,
        "filtered": view("filtered"),
        "unfiltered": view("unfiltered"),
        "scaled": view("scaled"),
    }
    if ("calibration", "ece") in drawn:
        figures["calibration"] = {n: summary(drawn["calibration", n]) for n in ("ece", "auroc")}
    return figures


def score(
    results: Results, scoring: Scoring, deciding: Deciding = NO_DECISIONS, samples: int = SAMPLES
) -> Scores:
    if not results.rows:
        raise OfaxError("There are no predictions to score. Check the file.")
    check_columns(results.rows, deciding.by)
    no_answers = results.withheld.get("accuracies")
    if no_answers and deciding.part(Deciding).model_dump(exclude_defaults=True):
        raise OfaxError(f"{no_answers} So leave out --by, --target-accuracy and --min-confidence.")
    tasks = {}
    drawn = []
    with Scorer(scoring, [results]) as scorer:
        for task, rows in by_task(results.rows).items():
            measured = scorer.measure(rows, results)
            # Tasks are resampled independently, each in the same way whatever stands beside it.
            seed = int.from_bytes(task.encode())
            drawn.append(draw(measured.estimators(), [row.group for row in rows], samples, seed))
            decisions = Decisions() if no_answers else _decisions(measured, deciding)
            tasks[task] = _task_scores(measured, _estimates(drawn[-1], scorer), decisions)
    scores: Scores = {
        "format_version": FORMAT_VERSION,
        "protocol": scorer.protocol.name,
        "method": scorer.method(samples),
        "decoding": decoding_of(results.rows),
        "tasks": tasks,
        "missing": scorer.missing,
        "withheld": dict(results.withheld),
    }
    if results.absent is not None:
        scores["rows_absent"] = results.absent
    if len(tasks) > 1:
        means = {key: values.mean(0) for key, values in stacked(drawn).items()}
        scores["combined"] = _estimates(means, scorer)
    if limit := limit_of(results.folders.values()):
        scores["limit"] = limit
    return scores


def stacked(drawn: list[dict[Key, Array]]) -> dict[Key, Array]:
    """The figures that all of several tasks, or runs, have."""
    shared = (key for key in drawn[0] if all(key in each for each in drawn))
    return {key: np.array([each[key] for each in drawn]) for key in shared}


def _estimates(drawn: Mapping[Key, Array], scorer: Scorer) -> Estimates:
    return {**arrange(drawn, scorer, estimate), "intervals": arrange(drawn, scorer, interval)}


def _task_scores(measured: Measured, estimates: Estimates, decisions: Decisions) -> TaskScores:
    rows = measured.corpus.rows
    references = [len(row.example.explanations) for row in rows if row.example.explanations]
    scores: TaskScores = {
        "rows": int(measured.labelled.sum()),
        "unlabelled": int((~measured.labelled).sum()),
        "cut": sum(row.said.cut for row in rows),
        "by_character": goes_by_character(measured.corpus),
        "untaught_full_stops": sum(map(_has_untaught_full_stop, rows)),
        "explained": int(measured.explained.sum()),
        "kept": int((measured.explained & measured.passed).sum()),
        "images": len({row.group for row in rows}),
        "references_per_row": fmean(references or [0]),
        "majority_ties": sum(len(majority_candidates(row)) > 1 for row in rows),
        "unexplained": sum(bool(row.references and not row.said.explanation) for row in rows),
        "not_a_choice": sum(map(_is_no_choice, itertools.compress(rows, ~measured.passed))),
        "selection_score": _selection_score(estimates),
        "guess": guess_of([measured]),
        **flattering(rows),
        **templates(rows),
        **estimates,
        **decisions,
        **_boxes(measured),
    }
    if measured.protocol.name != "evil":
        del scores["selection_score"]
    return scores


def _boxes(measured: Measured) -> Boxes:
    is_asked = {POINTING, BOXES_FOUND} & measured.statistics.keys()
    found = against_a_fixed_box(measured.corpus.rows) if is_asked else None
    return {"boxes": found} if found else {}


def _decisions(measured: Measured, deciding: Deciding) -> Decisions:
    """Where the model fails, and when a person should take over."""
    rows = measured.corpus.rows
    credits = measured.credits[measured.protocol.accuracy]
    labelled = list(itertools.compress(rows, measured.labelled))
    found = label_figures(labelled, ACCURACIES[measured.protocol.right])
    if deciding.by:
        unfiltered = {metric.name: each for metric, each in measured.view().items()}
        found["by"] = {name: slices(rows, credits, unfiltered, name) for name in deciding.by}
    if deciding.target_accuracy is None and deciding.min_confidence is None:
        return found
    if not labelled or any(row.said.confidence is None for row in labelled):
        raise OfaxError(
            f"A threshold needs rows of {rows[0].task} that each have a right answer and a "
            "confidence from 0 to 1. Leave out --target-accuracy and --min-confidence."
        )
    confidence = np.array([row.said.confidence for row in labelled], float)
    credits = credits[measured.labelled]
    if target := deciding.target_accuracy:
        pictures = np.array([row.group for row in labelled])
        found["threshold"] = find_threshold(confidence, credits, pictures.tolist(), target)
        for column, own_slices in found.get("by", {}).items():
            for value, at in places_by_value(labelled, column).items():
                own = find_threshold(confidence[at], credits[at], pictures[at].tolist(), target)
                own_slices[value]["threshold"] = own
    if deciding.min_confidence is not None:
        confidence[[bool(row.said.unfamiliar) for row in labelled]] = -1  # They always need it.
        found["review"] = review(confidence, credits, deciding.min_confidence)
    return found


def _is_no_choice(row: Row) -> bool:
    offered = row.rules.candidates(row.example)
    said = row.rules.named_in(row.said.answer, row.example)
    if not offered or said in offered or choices_named(said, offered):
        return False
    spellings = (text for each in offered for text in row.rules.spellings(row.example, each))
    return words_of(said) not in map(words_of, spellings)


def _has_untaught_full_stop(row: Row) -> bool:
    """A model that says just what it was taught cannot match such a reference."""
    ending = (text for text in row.references if text.endswith("."))
    return any(not row.rules.taught(text).endswith(".") for text in ending)


def _selection_score(figures: Estimates) -> float | None:
    """e-ViL's single figure. It needs SPICE."""
    names = ("meteor", "rouge_l", "cider", "spice", "bertscore")
    needed = [figures["accuracies"]["any"], *map(figures["filtered"].get, names)]
    known = [value for value in needed if value is not None]
    if len(known) < len(needed):
        return None
    accuracy, *n_grams, bertscore = known
    return harmonic_mean([harmonic_mean(n_grams), max(bertscore, 0)]) * accuracy / 100
