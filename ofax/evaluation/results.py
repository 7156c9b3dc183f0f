"""Reads anyone's results, recognised by content, and joins them to the right answers.

Some formats leave things out. What cannot be computed from a file is withheld, with the reason.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ofax.common.text import open_text, parse_json, read_json
from ofax.errors import OfaxError, abridge
from ofax.evaluation.predictions import (
    PREDICTIONS,
    Row,
    any_text,
    make_row,
    parse_row,
    scores_field,
    unique,
)
from ofax.readers.own.hugging_face import splits
from ofax.readers.rows import Fields, json_line_rows
from ofax.records import Example, Prediction
from ofax.tasks import get_task
from ofax.tasks.esnlive import LABELS
from ofax.tasks.vcr import CHOICES, choice_name

Lookup = Callable[[Mapping[str, str | None]], Iterable[Example]]
"""Given ids, with their pictures' names where known, the examples of the splits they are from."""

_NO_ANSWERS = "The rows hold explanations, and no right answers."
_ONLY_RIGHT = "The file holds only rows that were answered correctly."
_NOT_EXPLAINED = "The file holds no explanation after a wrong answer."


@dataclass(frozen=True)
class Results:
    rows: list[Row]
    withheld: Mapping[str, str] = field(default_factory=dict)
    """Why "accuracies", or a view, cannot be computed."""
    absent: tuple[str, ...] = ()
    """The ids in the data that the file lacks."""


@dataclass(frozen=True)
class _Said:
    id: str
    origin: str
    text: str
    explanation: str | None = None
    """If this is set, `text` is the answer. If not, it is all that was generated."""
    task: str | None = None


def read_results(source: Path | Iterable[Any], lookup: Lookup | None = None) -> Results:
    """`source` is a file, an evaluation's or a tested run's folder, or rows in memory."""
    if isinstance(source, Path):
        path: object = source
        entries = [entry for file in prediction_files(source) for entry in _entries(file)]
    else:
        path, entries = "The table", [row for *_, rows in splits(source) for row in rows]
    if not entries:
        raise OfaxError(f"{path} holds no predictions. Check the file.")
    first = entries[0].values
    if "references" in first and "gold_answers" not in first:
        return _bare(entries)
    if "gold_answers" in first:
        rows = unique((parse_row(entry), entry.origin) for entry in entries)
        return Results(rows, absent=_absent(rows, lookup) if lookup else ())
    if "generated_explanation" in first:
        return _evil(entries, lookup or (lambda _: map(_evil_example, entries)))
    if lookup is None:
        raise OfaxError(f"{path} lacks the right answers. Give --data the shards that have them.")
    if "caption" in first:
        return _captions(
            [_Said(e.id("image_id"), e.origin, any_text(e, "caption")) for e in entries], lookup
        )
    said = [
        _Said(
            e.id("id"), e.origin, any_text(e, "answer"), any_text(e, "explanation"), e.get("task")
        )
        for e in entries
    ]
    return _join(said, lookup)


def prediction_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    tested = sorted(path.glob(f"eval/*-test/{PREDICTIONS}"))
    if not tested and (path / "run.json").is_file():
        raise OfaxError(
            f"The run {path} has not been tested. Run its command again with --test, or give the "
            "folder that `ofax evaluate` wrote."
        )
    return tested or [path / PREDICTIONS]


def _bare(entries: list[Fields]) -> Results:
    """Explanations and their references, without questions or answers."""

    def row(number: int, entry: Fields) -> Row:
        given = {name: value for name, value in entry.values.items() if value is not None}
        if isinstance(given.get("references"), str):
            given["references"] = [given["references"]]
        blank = {"id": number, "task": "explanations", "answer": "", "gold_answers": {}}
        return parse_row(Fields(blank | given, entry.origin))

    rows = unique((row(number, entry), entry.origin) for number, entry in enumerate(entries, 1))
    return Results(rows, dict.fromkeys(("accuracies", "filtered", "scaled"), _NO_ANSWERS))


def _entries(path: Path) -> Iterator[Fields]:
    """The rows of JSON Lines, of a JSON list, or of OFA-X's parallel lists."""
    with open_text(path) as file:
        opening = next((line.strip() for line in file if line.strip()), "")
    try:
        first = parse_json(opening, path) if opening.startswith("{") else None
    except OfaxError:
        first = None
    whole_file = first is None or isinstance(first.get("id"), list) or "annotations" in first
    if not opening or not whole_file:
        yield from json_line_rows(path)
        return
    whole = read_json(path)
    if isinstance(whole, dict):
        columns = {name: whole.get(name) for name in ("id", "answer", "explanation")}
        lengths = {len(column) if isinstance(column, list) else None for column in columns.values()}
        if None in lengths or len(lengths) > 1:
            raise OfaxError(
                f"{path} is not a results file: it needs lists of equal length under id, answer "
                "and explanation. docs/evaluation.md lists the formats."
            )
        whole = [{name: whole[name][i] for name in columns} for i in range(len(whole["id"]))]
    for number, row in enumerate(whole if isinstance(whole, list) else [whole], 1):
        yield Fields(row, f"{path}, row {number}")


def _absent(rows: list[Row], lookup: Lookup) -> tuple[str, ...]:
    examples = lookup({row.id: row.image for row in rows})
    present = {(row.task, row.id) for row in rows}
    return tuple(e.id for e in examples if (e.task, e.id) not in present)


def _join(said: list[_Said], lookup: Lookup) -> Results:
    known: dict[str, list[Row]] = {}
    for example in lookup(dict.fromkeys(entry.id for entry in said)):
        known.setdefault(example.id, []).append(make_row(example, Prediction("", "", "", "")))
    rows, unknown = [], []
    for entry in said:
        matches = [row for row in known.get(entry.id, ()) if entry.task in (None, row.task)]
        if len(matches) > 1:
            raise OfaxError(f"{entry.origin}: several tasks have the id {entry.id}. Give --task.")
        if not matches:
            unknown.append(f"{entry.origin}: {entry.id}")
            continue
        task = get_task(matches[0].task)
        if entry.explanation is None:
            parsed = task.parse(entry.id, entry.text)
            answer, explanation, text = parsed.answer, parsed.explanation, entry.text
        else:  # The word goes once, as a word. The authors' scorer strips its letters.
            answer, text = task.meant(entry.text.strip()), None
            explanation = entry.explanation.strip().removeprefix("because ").strip()
        row = dataclasses.replace(matches[0], answer=answer, explanation=explanation, text=text)
        rows.append((row, entry.origin))
    if unknown:
        raise OfaxError(
            f"The data lacks {len(unknown):,} of the ids. Check --data, --task and "
            f"--split.{abridge(unknown)}"
        )
    joined = unique(rows)
    present = {(row.task, row.id) for row in joined}
    absent = tuple(
        row.id for group in known.values() for row in group if (row.task, row.id) not in present
    )
    return Results(joined, absent=absent)


def _captions(said: list[_Said], lookup: Lookup) -> Results:
    """COCO-caption results: "answer because explanation", or the explanation alone."""
    answered = 2 * sum("because" in entry.text.split()[:8] for entry in said) > len(said)
    if not answered:
        said = [dataclasses.replace(entry, text="", explanation=entry.text) for entry in said]
    results = _join(said, lookup)
    if results.absent and (not answered or all(row.credit for row in results.rows)):
        # Its maker has filtered it, so every row that is there counts as right.
        rows = [
            dataclasses.replace(
                row, answer=max(row.gold_answers, key=row.gold_answers.__getitem__, default="")
            )
            for row in results.rows
        ]
        withheld = dict.fromkeys(("accuracies", "unfiltered", "scaled"), _ONLY_RIGHT)
        return Results(results.rows if answered else rows, withheld, results.absent)
    withheld = {} if answered else dict.fromkeys(("accuracies", "filtered", "scaled"), _NO_ANSWERS)
    return dataclasses.replace(results, withheld=withheld)


def _evil_example(entry: Fields) -> Example:
    """That file has its own references, and its right answer shows the task."""
    gold = entry.get("gt")
    if isinstance(gold, dict):
        task, answers = "vqax", scores_field(entry, "gt", 1)
    elif gold in LABELS.values():
        task, answers = "esnlive", {gold: 1.0}
    else:
        task, answers = "vcr", {choice_name(entry.index("gt", CHOICES)): 1.0}
    references = entry.texts("correct_explanations")
    return Example(entry.id("question_id"), task, "", answers=answers, explanations=references)


def _evil(entries: list[Fields], lookup: Lookup) -> Results:
    """e-ViL's gen_test.json, which spells a missing explanation "None"."""
    said, complete = [], True
    for entry in entries:
        explanation = any_text(entry, "generated_explanation")
        complete = complete and explanation != "None"
        answer = entry.get("prediction")
        answer = choice_name(answer) if type(answer) is int else any_text(entry, "prediction")
        said.append(
            _Said(
                entry.id("question_id"),
                entry.origin,
                answer,
                "" if explanation == "None" else explanation,
            )
        )
    withheld = {} if complete else dict.fromkeys(("unfiltered", "scaled"), _NOT_EXPLAINED)
    return dataclasses.replace(_join(said, lookup), withheld=withheld)
