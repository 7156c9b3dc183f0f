"""Scores as tables. Each says how it was made."""

from collections.abc import Iterator, Mapping
from typing import Any

from ofax.common.console import figure
from ofax.common.csv_files import format_table
from ofax.evaluation.answers import LENIENCY, describe_gap
from ofax.evaluation.bootstrap import FEWEST_GROUPS
from ofax.evaluation.decision_tables import decision_notes, decision_tables
from ofax.evaluation.formats import RENDERERS, Table, number_form, with_interval
from ofax.evaluation.protocols import METRICS, NOT_ASKED, VIEWS, describe_judge, own_names


def describe_method(scores: Mapping[str, Any]) -> str:
    method = scores["method"]
    judge = f" {describe_judge(method['judge'])}" if "judge" in method else ""
    return (
        f"Protocol {scores['protocol']}: {method['accuracy']} accuracy, {method['filter']} filter, "
        f"{method['tokens']} text, BERTScore from {method['bertscore']}.{judge}"
    )


def describe_unavailable(missing: Mapping[str, str], protocol: str = "") -> list[str]:
    """Few installations have SPICE, and only e-ViL's selection score needs it."""
    was_named = NOT_ASKED in missing.values()
    names: dict[str, list[str]] = {}
    for name, reason in missing.items():
        if reason != NOT_ASKED and (name != "spice" or was_named or protocol == "evil"):
            names.setdefault(reason, []).append(METRICS[name])
    return [f"{', '.join(group)} did not run. {reason}" for reason, group in names.items()]


def shared_pictures(tasks: Mapping[str, Mapping[str, Any]]) -> str:
    """To end a caption with, since such pictures may flatter the figures."""
    return "".join(
        f". {count:,} of these {task} pictures are also in train"
        for task, result in tasks.items()
        if (count := result.get("pictures_in_train"))
    )


def describe_missing(scores: Mapping[str, Any]) -> list[str]:
    notes = describe_unavailable(scores["missing"], scores["protocol"])
    notes += [f"No {part} figures. {reason}" for part, reason in scores["withheld"].items()]
    return notes + [
        f"{task} has no filtered scores: the filter kept none of its rows that have references."
        for task, result in scores["tasks"].items()
        if result.get("kept") == 0 and result["rows"] and "filtered" not in scores["withheld"]
    ]


def _gaps(scores: Mapping[str, Any]) -> str:
    gaps = {
        task: describe_gap(result["accuracies"]["soft"], result["accuracies"]["lenient"])
        for task, result in scores["tasks"].items()
    }
    return "; ".join(f"{task} scores {gap}" for task, gap in gaps.items() if gap)


def score_tables(scores: Mapping[str, Any]) -> list[Table]:
    results = {**scores["tasks"], **({"mean": scores["combined"]} if "combined" in scores else {})}
    answers, explanations = [], []
    for task, result in results.items():
        accuracy = with_interval(result["accuracy"], result["intervals"]["accuracy"])
        answers.append(
            [
                task,
                str(result.get("rows", "")),
                accuracy,
                *map(figure, result["accuracies"].values()),
            ]
        )
        for view in VIEWS:
            count = str(result.get("kept" if view == "filtered" else "explained", ""))
            references = figure(result["references_per_row"]) if "rows" in result else ""
            explanations.append(
                [task, view, count, references, *(figure(result[view][m]) for m in METRICS)]
            )
    sureness = [
        [
            task,
            *map(with_interval, r["calibration"].values(), r["intervals"]["calibration"].values()),
        ]
        for task, r in results.items()
        if "calibration" in r
    ]
    protocol, kinds = f"protocol {scores['protocol']}", next(iter(results.values()))["accuracies"]
    if scores.get("decoding"):
        protocol += f", decoded with {scores['decoding']}"
    if scores.get("limit"):
        protocol += f", on each task's first {scores['limit']:,} rows"
    protocol += shared_pictures(scores["tasks"])
    if gaps := _gaps(scores):  # In the captions, which no form of a table leaves behind.
        protocol += f". Strict and lenient accuracy disagree: {gaps}"
    tables = [Table(f"Answers, {protocol}", ["task", "rows", "accuracy [95%]", *kinds], answers, 1)]
    if any(r[v][m] is not None for r in results.values() for v in VIEWS for m in METRICS):
        header = ["task", "view", "rows", "refs", *METRICS.values()]
        tables.append(Table(f"Explanations, {protocol}", header, explanations, 2))
    if sureness:
        header = ["task", "ECE [95%]", "AUROC [95%]"]
        tables.append(Table(f"Confidence, {protocol}", header, sureness, 1))
    tables += _own_tables(results, protocol, scores["method"].get("judge"))
    return [*tables, *decision_tables(scores["tasks"])]


def _own_tables(results: Mapping[str, Any], protocol: str, judge: str | None) -> list[Table]:
    def cell(result: Mapping[str, Any], view: str, name: str) -> str:
        return with_interval(
            result[view][name], result["intervals"][view][name], "", number_form(name)
        )

    rows = [
        [task, name, *(cell(result, view, name) for view in VIEWS)]
        for task, result in results.items()
        for name in own_names(result["unfiltered"])
    ]
    header = ["task", "metric", *(f"{view} [95%]" for view in VIEWS)]
    whose = f"Figures model-judged by {judge}, and any of your own" if judge else "Your own metrics"
    caption = f"{whose}, as the rows' mean, {protocol}"
    return [Table(caption, header, rows, 2)] if rows else []


def validation_table(line: Mapping[str, Any]) -> Table:
    def counted(result: Mapping[str, Any]) -> str:
        whole = f" of {result['sampled_from']:,}" if "sampled_from" in result else ""
        return f"{result['examples']:,}{whole}"

    rows = [
        [task, counted(r), figure(r["loss"], 3), figure(r["accuracy"]), figure(r["bertscore"])]
        for task, r in line["tasks"].items()
    ]
    header = ["task", "rows", "loss", "accuracy", "BERTScore"]
    return Table(
        f"Validation at step {line['step']:,}{shared_pictures(line['tasks'])}", header, rows, 1
    )


def _decision_lines(tasks: Mapping[str, Any]) -> Iterator[list[Any]]:
    for task, result in tasks.items():
        if count := result.get("pictures_in_train"):
            yield [task, "data", "pictures_in_train", count, None, None]
        for answer, found in result.get("labels", {}).items():
            for name, value in found.items():
                yield [task, f"answer={answer}", name, value, None, None]
        for column, values in result.get("by", {}).items():
            for value, found in values.items():
                view = f"by {column}={value}"
                yield [task, view, "rows", found["rows"], None, None]
                yield [
                    task,
                    view,
                    "accuracy",
                    found["accuracy"],
                    *(found["interval"] or (None, None)),
                ]
        for view in ("threshold", "review"):
            for name, value in result.get(view, {}).items():
                if name != "reason":
                    yield [task, view, name, value, None, None]


def _csv(scores: Mapping[str, Any]) -> str:
    """One line for each figure, at full precision. One that did not run is an empty cell."""
    rows = [
        [
            scores["protocol"],
            task,
            view,
            name,
            value,
            *(result["intervals"][view][name] or (None, None)),
        ]
        for task, result in {**scores["tasks"], "mean": scores.get("combined")}.items()
        for view in (("accuracies", *VIEWS, "calibration") if result else ())
        for name, value in result.get(view, {}).items()
    ]
    rows += [[scores["protocol"], *line] for line in _decision_lines(scores["tasks"])]
    header = ["protocol", "task", "view", "metric", "value", "low", "high"]
    if decoding := scores.get("decoding"):
        header, rows = [*header, "decoding"], [[*row, decoding] for row in rows]
    if judge := scores["method"].get("judge"):
        header = [*header, "model_judged_by"]
        rows = [[*row, judge if row[3] == "judge" else None] for row in rows]
    return format_table(header, rows)


_NOTES = {
    "unlabelled": "{:,} more row(s) have no right answer. Accuracy leaves them out.",
    "cut": "{:,} output(s) were cut off by the limit on their length. Raise --max-new-tokens.",
    "by_character": "its script is not Latin, so n-grams are of Unicode words or of characters.",
    "majority_ties": "in {} rows the majority is a tie, given to the first.",
    "untaught_full_stops": "in {:,} row(s) a reference ends in a full stop, which models are "
    "taught to drop. So even perfect outputs score under 100 on BERTScore and untokenised text.",
}


def score_notes(scores: Mapping[str, Any]) -> list[str]:
    notes = [describe_method(scores), *describe_missing(scores)]
    if scores.get("rows_absent"):
        notes.append(f"The file lacks {scores['rows_absent']:,} of the data's rows.")
    notes += [LENIENCY] if _gaps(scores) else []
    if any(
        r["accuracy"] is not None and not r["intervals"]["accuracy"]
        for r in scores["tasks"].values()
    ):
        notes.append(
            f"There is no interval where all rows agree, or under {FEWEST_GROUPS} pictures."
        )
    for task, result in scores["tasks"].items():
        counted = [key for key in _NOTES if result[key]]
        if "accuracies" in scores["withheld"]:  # No row is expected to have an answer.
            counted = [key for key in counted if key != "unlabelled"]
        notes += [f"{task}: {_NOTES[key].format(result[key])}" for key in counted]
        ciders = [result[view]["cider"] is not None for view in ("filtered", "unfiltered")]
        if result["kept"] and ciders == [False, True] and "filtered" not in scores["withheld"]:
            notes.append(f"{task}: filtered CIDEr needs right answers whose references differ.")
        auroc = result["intervals"].get("calibration", {}).get("auroc")
        if auroc and auroc[1] < 50:
            notes.append(
                f"{task}: the model is surer of its wrong answers than of its right ones, so "
                "--min-confidence would do harm."
            )
        if "selection_score" in result:
            notes.append(f"{task}: e-ViL's selection score is {figure(result['selection_score'])}.")
    return notes + decision_notes(scores["tasks"])


def render_scores(scores: Mapping[str, Any], form: str = "text") -> str:
    if form == "csv":
        return _csv(scores)
    return RENDERERS[form](score_tables(scores), score_notes(scores))
