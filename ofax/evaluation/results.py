"""Reads anyone's results, recognised by content, and joins them to the right answers.

Some formats leave things out. What cannot be computed from a file is withheld, with the reason.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from ofax.common.console import log
from ofax.common.files import is_run
from ofax.errors import OfaxError, abridge
from ofax.evaluation import tabled
from ofax.evaluation.predictions import (
    PREDICTIONS,
    Row,
    any_text,
    make_row,
    parse_row,
    scores_field,
    unique,
)
from ofax.evaluation.protocols import NO_EXPLANATIONS, NO_REFERENCES, VIEWS
from ofax.readers.fields import RowReader
from ofax.readers.fields.cells import parse_written, plain_value
from ofax.readers.fields.columns import ANSWERS, Renames
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Fields
from ofax.readers.tables import find_tables, tables_in_file
from ofax.records import Example, Prediction, best_of
from ofax.tasks import TASKS, get_task
from ofax.tasks.esnlive import LABELS
from ofax.tasks.vcr import CHOICES, choice_name

Lookup = Callable[[Mapping[str, str | None]], Iterable[Example]]
"""Given ids, with their pictures' names where known, the examples of the splits they are from."""

_NO_ANSWERS = "The rows hold explanations, and no right answers."
_GIVEN_ANSWERS = "The model was given its answers to explain."
_ONLY_RIGHT = "The file holds only rows that were answered correctly."
_NOT_EXPLAINED = "The file holds no explanation after a wrong answer."
_OF_ANSWERS = ("accuracies", "filtered", "scaled")
_STRUCTURED = {"gold_answers", "references", "answer_counts", "choices", "columns", "cut"}
_STRUCTURED |= {"confidence", "probabilities", "format_version"}


@dataclass(frozen=True)
class Results:
    rows: list[Row]
    withheld: Mapping[str, str] = field(default_factory=dict)
    """Why "accuracies", or a view, cannot be computed."""
    absent: tuple[str, ...] = ()
    """The ids in the data that the file lacks."""
    folders: Mapping[str, Path] = field(default_factory=dict, compare=False)
    """The evaluation that each task's rows came from, if they did."""


@dataclass(frozen=True)
class _Said:
    id: str
    origin: str
    text: str
    explanation: str | None = None
    """If this is set, `text` is the answer. If not, it is all that was generated."""
    task: str | None = None
    confidence: float | None = None


class Data(Protocol):
    """The shards that --data, --task and --split name."""

    @property
    def split(self) -> str | None: ...

    def examples(self, pictures: Mapping[str, str | None]) -> Iterable[Example]: ...

    def search(self, wanted: Callable[[Example], bool]) -> Iterable[tuple[str, Example]]: ...


def read_results(
    source: Path | Iterable[Any],
    data: Data | None = None,
    task: str | None = None,
    renames: Renames | None = None,
) -> Results:
    """`source` is a file, an evaluation's or a tested run's folder, or rows in memory."""
    reader = RowReader(tabled.TO_SCORE, renames, strict=False)
    name = str(source) if isinstance(source, Path) else "The table"
    entries = _entries(source, reader)
    if not entries:
        raise OfaxError(f"{name} holds no predictions. Check the file.")
    lookup = data.examples if data else None
    first = entries[0].values
    if "gold_answers" in first:
        parsed = [(parse_row(_as_in_json(entry)), entry.origin) for entry in entries]
        rows = unique(parsed)
        files = prediction_files(source) if isinstance(source, Path) else []
        folders = {
            row.task: file.parent
            for file in files
            if file.name == PREDICTIONS
            for row, origin in parsed
            if origin.startswith(str(file))
        }
        return Results(rows, absent=_absent(rows, lookup) if lookup else (), folders=folders)
    if "references" in first:
        return _bare(list(map(_as_in_json, entries)))
    if "generated_explanation" in first and not renames:
        return _evil(entries, lookup or (lambda _: map(_evil_example, entries)))
    table = list(reader.read(entries, name))
    if reader.used.keys() & {"predicted_answer", "predicted_explanation"}:
        return _tabled(table, reader, name, data, task)
    if lookup is None:
        raise OfaxError(
            f"{name} lacks the right answers. Give --data the shards that have them. Or if it "
            "holds both them and a system's, say which is which, with --column "
            "predicted_answer=NAME."
        )
    if "caption" in first:
        return _captions(
            [_Said(e.id("image_id"), e.origin, any_text(e, "caption")) for e in entries], lookup
        )
    if data and not any(row.own_id() or row.alias() for row in table) and "question" in reader.used:
        own = {
            f"predicted_{f}": reader.used[f] for f in ("answer", "explanation") if f in reader.used
        }
        if own:  # Without ids, its rows are found by their pictures and questions.
            others = {
                k: v for k, v in (renames or {}).items() if k not in ("answer", "explanation")
            }
            reader = RowReader(tabled.TO_SCORE, others | own, strict=False)
            table = list(reader.read(entries, name))
            return _tabled(table, reader, name, data, task)
    results = _join(list(map(_said, table)), lookup)
    if "explanation" in reader.used or any(row.explanation for row in results.rows):
        return results
    return dataclasses.replace(results, withheld=dict.fromkeys(VIEWS, NO_EXPLANATIONS))


def _entries(source: Path | Iterable[Any], reader: RowReader) -> list[Fields]:
    spellings = reader.required(*tabled.SAID[:2], "answer", "explanation").values()
    required = {"answer": [*itertools.chain(*spellings), "caption", "generated_explanation"]}
    if isinstance(source, Path):
        tables = [t for file in prediction_files(source) for t in tables_in_file(file, required)]
    else:
        tables = list(find_tables([source], required))
    for table in tables:
        if table.key == "annotations":
            raise OfaxError(
                f"{source} is not a results file: it holds references. docs/evaluation.md lists "
                "the formats."
            )
    return [row for table in tables for row in table.rows]


def _tabled(
    table: list[TableRow], reader: RowReader, name: str, data: Data | None, task: str | None
) -> Results:
    withheld = {}
    comparable = (
        field in reader.used and f"predicted_{field}" in reader.used
        for field in ("answer", "explanation")
    )
    if data:
        rows = tabled.by_the_data(table, data.search, data.split)
    elif any(comparable):
        rows = tabled.by_own_answers(table, reader, task)
        if "image" not in reader.used:
            log.warning(
                f"{name} has no column image, so intervals and thresholds take each row for a "
                "picture of its own. If rows share pictures, give --column image=NAME."
            )
    else:
        raise OfaxError(
            f"{name} lacks the right answers. Give --data the shards that have them, or say which "
            "column does, with --column answer=NAME."
        )
    unusable = [row.origin for row in table if tabled.confidence_in(row) is None]
    if unusable and any(row.one("confidence") for row in table):
        log.warning(
            f"{unusable[0]}: the confidence is no number from 0 to 1, so there are no figures on "
            "confidence."
        )
    if "predicted_answer" not in reader.used or not any(row.gold_answers for row in rows):
        withheld = dict.fromkeys(_OF_ANSWERS, _NO_ANSWERS)
    elif any(row.one("given_answer") for row in table):
        withheld = dict.fromkeys(_OF_ANSWERS, _GIVEN_ANSWERS)
    if "predicted_explanation" not in reader.used:
        withheld |= dict.fromkeys(VIEWS, NO_EXPLANATIONS)
    elif not data and "explanation" not in reader.used:
        withheld |= dict.fromkeys(VIEWS, NO_REFERENCES)
    return Results(rows, withheld)


def _said(row: TableRow) -> _Said:
    """Of another system's table, in which `answer` and `explanation` are its own."""
    row_id = row.own_id() or row.alias()
    field = next((name for name in ANSWERS if name in row.headers), None)
    if row_id is None or field is None:
        lacking = "answer" if row_id else "id"
        raise OfaxError(f"{row.origin}: the {lacking} is missing. {row.hint(lacking)}")
    explanation = row.one("explanation") if "explanation" in row.headers else None
    task = row.one("task").lower() or None
    return _Said(row_id, row.origin, row.one(field), explanation, task, tabled.confidence_in(row))


def _as_in_json(entry: Fields) -> Fields:
    """A CSV has every value as a text, and a DataFrame has NumPy's."""
    values = {}
    for name, cell in entry.values.items():
        value = plain_value(cell)
        if name in _STRUCTURED and isinstance(value, str):
            parsed = parse_written(value)
            value = value if name == "references" and not isinstance(parsed, list) else parsed
        if isinstance(value, dict):  # Parquet gives every row every key.
            value = {key: item for key, item in value.items() if item is not None}
        values[name] = cell if value is None and name in ("answer", "explanation") else value
    return Fields(values, entry.origin)


def prediction_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    tested = sorted(path.glob(f"eval/*-test/{PREDICTIONS}"))
    if not tested and is_run(path):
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
    return Results(rows, dict.fromkeys(_OF_ANSWERS, _NO_ANSWERS))


def _absent(rows: list[Row], lookup: Lookup) -> tuple[str, ...]:
    examples = lookup({row.id: row.image for row in rows})
    present = {(row.task, row.id) for row in rows}
    return tuple(e.id for e in examples if (e.task, e.id) not in present)


def _join(said: list[_Said], lookup: Lookup) -> Results:
    known: dict[str, list[Row]] = {}
    for example in lookup(dict.fromkeys(entry.id for entry in said)):
        known.setdefault(example.id, []).append(make_row(example, Prediction("", "", "", "")))
    tasks = {row.task for group in known.values() for row in group}
    rows, unknown = [], []
    for entry in said:
        matches = known.get(entry.id, [])
        if entry.task in tasks or entry.task in TASKS:  # Else that column means something else.
            matches = [row for row in matches if row.task == entry.task]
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
        row = dataclasses.replace(
            matches[0],
            answer=answer,
            explanation=explanation,
            text=text,
            confidence=entry.confidence,
        )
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
        rows = [dataclasses.replace(row, answer=best_of(row.gold_answers)) for row in results.rows]
        withheld = dict.fromkeys(("accuracies", "unfiltered", "scaled"), _ONLY_RIGHT)
        return Results(results.rows if answered else rows, withheld, results.absent)
    withheld = {} if answered else dict.fromkeys(_OF_ANSWERS, _NO_ANSWERS)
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
