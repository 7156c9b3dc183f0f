"""Scores as tables. Each caption says how they were made, since no form leaves that out."""

from collections.abc import Iterator

from ofax.common.console import figure, with_interval
from ofax.evaluation.metrics import METRICS
from ofax.evaluation.reporting.boxes import box_notes, box_table
from ofax.evaluation.reporting.decisions import decision_tables
from ofax.evaluation.reporting.figures import as_csv, with_mean
from ofax.evaluation.reporting.formats import RENDERERS, Table, label, number_form
from ofax.evaluation.reporting.notes import (
    LENIENCY,
    describe_flattering,
    describe_gap,
    describe_method,
    name_protocol,
)
from ofax.results import NOT_ASKED, VIEWS, Scores, TaskScores
from ofax.verdict import few_templates, guesses_in, lead_table, verdict

_KINDS = {"soft": "soft", "any": "any", "majority": "most votes", "lenient": "lenient"}
"""The heading of each kind of accuracy."""


def render_scores(scores: Scores, form: str = "text") -> str:
    if form == "csv":
        return as_csv(scores)
    return RENDERERS[form](score_tables(scores), score_notes(scores), score_verdict(scores))


def score_verdict(scores: Scores) -> str:
    return verdict(guesses_in(scores["tasks"]))


def score_tables(scores: Scores) -> list[Table]:
    how = name_protocol(scores["protocol"], untuned="untuned" in scores["method"])
    if scores["decoding"]:
        how += f", decoded with {scores['decoding']}"
    if "limit" in scores:
        how += f", on each task's first {scores['limit']:,} rows"
    how += describe_flattering(scores["tasks"])
    if _gaps(scores) and scores["protocol"] != "lenient":
        how += f". Strict and lenient accuracy disagree: {_gaps(scores)}"
    tables = [make(scores, how) for make in (_answers, _explanations, _confidence, _own)]
    tables.insert(1, Table(*lead_table(guesses_in(scores["tasks"]))))
    tables.insert(2, box_table(scores["tasks"]))
    return [table for table in (*tables, *decision_tables(scores["tasks"])) if table.rows]


def _gaps(scores: Scores) -> str:
    gaps = {
        task: describe_gap(result["accuracies"]["soft"], result["accuracies"]["lenient"])
        for task, result in scores["tasks"].items()
    }
    return "; ".join(f"{task} scores {gap}" for task, gap in gaps.items() if gap)


def _other_accuracies(scores: Scores) -> list[str]:
    """The kinds that differ from the protocol's in some task."""
    results = scores["tasks"].values()
    return [
        kind
        for kind in _KINDS
        if any(each["accuracies"][kind] != each["accuracy"] for each in results)
    ]


def _answers(scores: Scores, how: str) -> Table:
    kinds = _other_accuracies(scores)
    rows = []
    for task, result in with_mean(scores).items():
        count = str(scores["tasks"][task]["rows"]) if task in scores["tasks"] else ""
        accuracy = with_interval(result["accuracy"], result["intervals"]["accuracy"])
        rows.append(
            [task, count, accuracy, *(figure(result["accuracies"][kind]) for kind in kinds)]
        )
    return Table(
        f"Answers, {how}", ["task", "rows", "accuracy [95%]", *map(_KINDS.__getitem__, kinds)], rows
    )


def _explanations(scores: Scores, how: str) -> Table:
    named = next(iter(scores["tasks"].values()))["unfiltered"]
    asked = [name for name in METRICS if name in named and scores["missing"].get(name) != NOT_ASKED]
    rows = []
    for task, result in with_mean(scores).items():
        own = scores["tasks"].get(task)
        for view in VIEWS:
            count = str(own["kept" if view == "filtered" else "explained"]) if own else ""
            references = figure(own["references_per_row"]) if own else ""
            rows.append([task, view, count, references, *map(figure, map(result[view].get, asked))])
    is_empty = all(cell == figure(None) for row in rows for cell in row[4:])
    header = ["task", "view", "rows", "refs", *map(label, asked)]
    caption = ". ".join([f"Explanations, {how}", *few_templates(scores["tasks"])])
    return Table(caption, header, [] if is_empty else rows, 2)


def _confidence(scores: Scores, how: str) -> Table:
    rows = []
    for task, result in with_mean(scores).items():
        if "calibration" in result:
            intervals = result["intervals"]["calibration"].values()
            rows.append([task, *map(with_interval, result["calibration"].values(), intervals)])
    return Table(f"Confidence, {how}", ["task", "ECE [95%]", "AUROC [95%]"], rows)


def _own(scores: Scores, how: str) -> Table:
    rows = []
    for task, result in with_mean(scores).items():
        for name in (name for name in result["unfiltered"] if name not in METRICS):
            pairs = ((result[view][name], result["intervals"][view][name]) for view in VIEWS)
            rows.append([task, name, *(with_interval(*p, form=number_form(name)) for p in pairs)])
    judge = scores["method"].get("judge")
    whose = f"Figures model-judged by {judge}, and any of your own" if judge else "Your own metrics"
    header = ["task", "metric", *(f"{view} [95%]" for view in VIEWS)]
    return Table(f"{whose}, as the rows' mean, {how}", header, rows, 2)


def score_notes(scores: Scores) -> list[str]:
    notes = describe_method(scores)
    if scores.get("rows_absent"):
        notes.append(f"The file lacks {scores['rows_absent']:,} of the data's rows.")
    if _gaps(scores):
        notes.append(LENIENCY)
    for task, result in scores["tasks"].items():
        notes += (f"{task}: {note}" for note in _task_notes(result, scores))
    return notes


def _task_notes(result: TaskScores, scores: Scores) -> Iterator[str]:
    if "filtered" not in scores["withheld"]:
        if not result["explained"]:
            yield "none of its rows has a reference, so its explanations are not scored."
        elif result["rows"] and not result["kept"]:
            yield "the filter kept none of its rows that have references, so that view is empty."
        elif result["filtered"]["cider"] is None and result["unfiltered"]["cider"] is not None:
            yield "filtered CIDEr needs right answers whose references differ."
    if "boxes" in result:
        yield from box_notes(result["boxes"])
    if result["unlabelled"] and "accuracies" not in scores["withheld"]:
        yield f"{result['unlabelled']:,} more row(s) have no right answer, and no part in accuracy."
    if result["cut"]:
        yield f"{result['cut']:,} output(s) were cut off at their limit. Raise --max-new-tokens."
    if result["not_a_choice"] and "accuracies" not in scores["withheld"]:
        yield f"{result['not_a_choice']:,} answer(s) are none of the choices. Try --rank-answers."
    if result["unexplained"] and "unfiltered" not in scores["withheld"]:
        yield f"{result['unexplained']:,} row(s) have no explanation, and score 0. Try --ask-why."
    if result["by_character"]:
        yield "its script is not Latin, so n-grams are of Unicode words or of characters."
    if result["majority_ties"] and "majority" in (
        *_other_accuracies(scores),
        scores["method"]["filter"],
    ):
        yield f"in {result['majority_ties']} rows the votes are tied, and the first answer counts."
    if result["untaught_full_stops"]:
        yield (
            f"in {result['untaught_full_stops']:,} row(s) a reference ends in a full stop, which "
            "models are taught to drop. So even perfect outputs score under 100 on BERTScore and "
            "untokenised text."
        )
    auroc = result["intervals"].get("calibration", {}).get("auroc")
    if auroc and auroc[1] < 50:
        yield "the model is surer of its wrong answers, so --min-confidence would do harm."
    if "selection_score" in result:
        yield f"e-ViL's selection score is {figure(result['selection_score'])}."
    if "threshold" in result:
        threshold = result["threshold"]
        promise = f"new rows like these reach {threshold['target']:g}% in nine cases of ten."
        if "reason" in threshold:
            yield f"there is no threshold. {threshold['reason']}"
        elif threshold["confidence"]:
            yield f"with --min-confidence {threshold['confidence']}, {promise}"
        else:
            yield f"all rows can be left to the model: {promise}"
    for column, slices in result.get("by", {}).items():
        for value, own in slices.items():
            if reason := own["threshold"].get("reason") if "threshold" in own else None:
                yield f"{column} {value:.80} has no threshold. {reason}"
