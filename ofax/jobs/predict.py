"""Opening a model to ask it, and having it answer every row of a table."""

import dataclasses
import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from ofax.common.console import log, progress
from ofax.common.csv_files import as_written, format_table
from ofax.common.doors import python_door
from ofax.common.files import exclusive, write_json_lines, write_text
from ofax.common.journal import Journal
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError
from ofax.evaluation.reading.tables import picture_label
from ofax.jobs import Location, as_flags
from ofax.jobs.predict_input import read_input
from ofax.jobs.settings import Predicting
from ofax.keywords import AskingKeywords
from ofax.models.options import Asking
from ofax.predict import Predictor
from ofax.readers.fields.cells import as_json, plain_value
from ofax.readers.fields.pictures import pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import Defaults, TableQuestion
from ofax.records import SAID, SAID_COLUMNS, Prediction, Prompt

_ROWS_PER_SAVE = 64


@python_door()
@shows_keywords(Asking)
def load(model: Location, **keywords: Unpack[AskingKeywords]) -> Predictor:
    """Opens a model folder, a published checkpoint, a hub id or `models:/name@alias`.

    A question's own way of decoding wins over the one that is given here.
    """
    return Predictor.load(Asking.parse(as_flags({"model": model, **keywords})))


def predict_table(
    source: Path, out: Path, settings: Predicting, asked: Mapping[str, Any] | None = None
) -> int:
    """Writes each row with its prediction, and returns how many. The same call resumes.

    `source` is tables, or a folder of pictures. `asked` are cells for every row, by field.
    """
    if out.suffix.lower() not in (".csv", ".jsonl"):
        raise OfaxError(f"{out} must end in .csv or .jsonl, which says how to write it.")
    if not source.exists():
        raise OfaxError(f"There is no {source}. Give --input a table, or a folder of pictures.")
    if out.resolve() == source.resolve():
        raise OfaxError(f"{out} is the input. Choose another --out.")
    _refuse_to_replace(out)
    predictor = Predictor.load(settings, with_digest=True)
    questions = read_input(source, settings, predictor.prompter, asked or {})
    defaults = Defaults(settings.task, settings.answer)
    may_be_marked = settings.min_confidence is not None

    def prompt(question: TableQuestion) -> Prompt:
        return predictor.checked_prompt(question, defaults, predictor.decoding)

    keys = []
    shown = []
    for question in progress("checking", iterable=questions, leave=False):
        checked = prompt(question)
        keys.append(_key(predictor, checked))
        shown.append(_with_choices(question, checked.example.choices))
        may_be_marked |= bool(predictor.prompter.unfamiliar(checked))
    _refuse_columns_of_ours(source, questions, may_be_marked=may_be_marked)
    saved = out.with_name(f".{out.name}.progress")
    lock = saved.with_suffix(".lock")
    with (
        exclusive(lock, f"Another job is writing {out}."),
        predictor.answerer.remembering(saved.with_suffix(".replies")),
    ):
        journal = Journal(saved)
        if done := sum(key in journal for key in keys):
            log.info(f"{done:,} of {len(keys):,} rows were answered before.")
        by_key = dict(zip(keys, questions, strict=True))
        todo = [key for key in by_key if key not in journal]
        step = max(_ROWS_PER_SAVE, predictor.answerer.batch_size)
        with progress("answering", len(todo), unit=" rows") as bar:
            for start in range(0, len(todo), step):
                some = todo[start : start + step]
                new = predictor.complete([prompt(by_key[key]) for key in some])
                journal.add({key: each.as_json() for key, each in zip(some, new, strict=True)})
                bar.update(len(some))
        _refuse_to_replace(out)
        _write(out, _with_splits(shown), [journal[key] for key in keys])
        saved.unlink()
        lock.unlink()
    said = [Prediction.from_json("", journal[key]) for key in keys]
    predictor.warn_of_cuts(said)
    reasons = Counter(each.unfamiliar for each in said if each.unfamiliar)
    for reason, count in reasons.most_common():
        log.warning(f"{count:,} row(s) need review. {reason}")
    return len(keys)


def _with_choices(question: TableQuestion, choices: Sequence[str]) -> TableQuestion:
    """Those that the model added are written too, so that the row can be scored and trained on."""
    row = question.row
    if choices and not row.choices() and len(row.headers.get("choices", ())) < 2:
        return dataclasses.replace(question, row=row.adding("choices", list(choices)))
    return question


def _refuse_columns_of_ours(
    source: Path, questions: Sequence[TableQuestion], *, may_be_marked: bool
) -> None:
    for name in dict.fromkeys(name for question in questions for name in question.row.raw.values):
        is_free = name in ("needs_review", "unfamiliar") and not may_be_marked
        if name in SAID_COLUMNS.values() and not is_free:
            raise OfaxError(f"{source} has a column {name}, as predictions do. Rename that column.")


def _refuse_to_replace(out: Path) -> None:
    if out.exists():
        raise OfaxError(f"{out} exists. Choose another --out, or delete it.")


def _key(predictor: Predictor, prompt: Prompt) -> str:
    """All that decides an answer. So a saved one is never taken for another model's or row's."""
    answerer = predictor.answerer
    example = prompt.example
    how = (answerer.digest, answerer.precision, predictor.decoding, predictor.traits.max_new_tokens)
    asked = (example.task, prompt.text, example.context, example.boxes, prompt.given_answer)
    marked = predictor.prompter.unfamiliar(prompt)
    content = repr((how, predictor.traits.temperatures, asked, prompt.own_instruction, marked))
    return hashlib.sha256(content.encode() + b"".join(example.pictures)).hexdigest()


def _with_splits(questions: Sequence[TableQuestion]) -> list[dict[Any, Any]]:
    """Rows from files of several splits must not pass for one split's when they are scored."""
    rows = list(map(_cells, questions))
    if len({question.split for question in questions}) > 1:
        for row, question in zip(rows, questions, strict=True):
            if "split" not in question.row.headers:
                row["split"] = question.split
    return rows


def _cells(question: TableQuestion) -> dict[Any, Any]:
    """The row as it came. Bytes cannot be written, so a picture without a name gets its hash."""
    row = question.row
    cells = {name: as_json(cell) for name, cell in row.raw.values.items()}
    for name in row.headers.get("image", ()):
        cell = plain_value(row.raw.values[name])
        listed = cell if isinstance(cell, list) else [cell]
        if not all(isinstance(each, str | os.PathLike | None) for each in listed):
            pictures = pictures_in(TableRow(row.raw, {"image": [name]}))
            labels = [each.name or picture_label(each.data or b"") for each in pictures]
            cells[name] = labels[0] if len(labels) == 1 else labels
    return cells


def _write(out: Path, rows: Sequence[dict[Any, Any]], said: Sequence[Mapping[str, Any]]) -> None:
    added = {name: new for name, new in SAID_COLUMNS.items() if any(name in each for each in said)}
    unset = {name: False if SAID[name] is bool else None for name in added}
    whole = [
        row | {new: each.get(name, unset[name]) for name, new in added.items()}
        for row, each in zip(rows, said, strict=True)
    ]
    if out.suffix.lower() == ".jsonl":
        write_json_lines(out, whole)
        return
    names = [*dict.fromkeys(name for row in rows for name in row), *added.values()]
    lines = ([_cell(row.get(name)) for name in names] for row in whole)
    write_text(out, format_table(list(map(as_written, names)), lines))


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
