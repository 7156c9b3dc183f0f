"""Opening a model to ask it, and having it answer every row of a table."""

import hashlib
import json
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from ofax.common.console import log, progress
from ofax.common.csv_files import as_written, format_table
from ofax.common.doors import python_door
from ofax.common.files import (
    exclusive,
    open_for_writing,
    read_whole_lines,
    write_json_lines,
    write_text,
)
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError
from ofax.evaluation.tabled import picture_label
from ofax.jobs import Location, as_flags, job
from ofax.keywords import AskingKeywords
from ofax.models.options import Asking, Caching, Decoding, Opening
from ofax.predict import Predictor
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader, describe_columns
from ofax.readers.fields.cells import as_json, plain_value
from ofax.readers.fields.columns import TO_ASK, Renames
from ofax.readers.fields.pictures import pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import Defaults, TableQuestion, read_questions
from ofax.readers.rows import at_least_one
from ofax.readers.tables import as_sources
from ofax.records import Prompt

_COLUMNS = {
    "answer": "predicted_answer",
    "explanation": "predicted_explanation",
    "confidence": "confidence",
    "choice": "predicted_choice",
    "probabilities": "probabilities",
    "context_cut": "context_cut",
    "needs_review": "needs_review",
}
_ROWS_PER_SAVE = 64


@python_door()
@shows_keywords(Opening, Decoding, Caching)
def load(
    model: Location, *, precision: str = "auto", **settings: Unpack[AskingKeywords]
) -> Predictor:
    """Opens a model folder, a published checkpoint, a hub id or `models:/name@alias`.

    A question's own way of decoding wins over the one that is given here.
    """
    return Predictor.load(
        Asking.parse(as_flags({"model": model, "precision": precision, **settings}))
    )


@job
def predict_table(
    *,
    model: Location,
    input: Location,
    out: Path,
    task: str | None = None,
    images: Iterable[Location] | None = None,
    column: Renames | None = None,
    ignore_column: Collection[str] = (),
    optional_pictures: bool = False,
    answer: str | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    **settings: Any,
) -> int:
    """Writes each row with its prediction, and returns how many. The same call resumes."""
    source = Path(input)
    if out.suffix.lower() not in (".csv", ".jsonl"):
        raise OfaxError(f"{out} must end in .csv or .jsonl, which says how to write it.")
    if not source.exists():
        raise OfaxError(f"There is no {source}. Give --input a table of image and question.")
    if out.resolve() == source.resolve():
        raise OfaxError(f"{out} is the input. Choose another --out.")
    _refuse_to_replace(out)
    asking = Asking.parse(as_flags({"model": model, "precision": precision, **settings}))
    assets = Assets(as_sources(images) or [source if source.is_dir() else source.parent])
    reader = RowReader(TO_ASK, column, ignored=ignore_column, optional_pictures=optional_pictures)
    questions = list(at_least_one(read_questions([source], assets, reader), source))
    for name in dict.fromkeys(name for question in questions for name in question.row.raw.values):
        if name in _COLUMNS.values() and (name != "needs_review" or "min_confidence" in settings):
            raise OfaxError(f"{source} has a column {name}, as predictions do. Rename it.")
    predictor = Predictor.load(asking, with_digest=True)
    questions = predictor.as_trained(questions, reader)
    log.info(describe_columns(reader.used, reader.unused))

    def prompt(question: TableQuestion) -> Prompt:
        name = predictor.task_of(question.row, task, default=None)
        return predictor.checked_prompt(question, name, Defaults(answer), predictor.decoding)

    checking = progress("checking", iterable=questions, leave=False)
    keys = [_key(predictor, prompt(question)) for question in checking]
    saved = out.with_name(f".{out.name}.progress")
    lock, replies = saved.with_suffix(".lock"), saved.with_suffix(".replies")
    with exclusive(lock, f"Another job is writing {out}."), predictor.remembering(replies):
        said = _read_progress(saved)
        if done := sum(key in said for key in keys):
            log.info(f"{done:,} of {len(keys):,} rows were answered before.")
        by_key = dict(zip(keys, questions, strict=True))
        todo = [key for key in by_key if key not in said]
        step = max(_ROWS_PER_SAVE, batch_size or predictor.batch_size)
        with (
            open_for_writing(saved, "a") as file,
            progress("answering", len(todo), unit=" rows") as bar,
        ):
            for start in range(0, len(todo), step):
                some = todo[start : start + step]
                new = predictor.complete([prompt(by_key[key]) for key in some], batch_size)
                for key, prediction in zip(some, new, strict=True):
                    said[key] = {"key": key, **prediction.as_json()}
                    file.write(json.dumps(said[key]).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
                bar.update(len(some))
        _refuse_to_replace(out)
        _write(out, list(map(_cells, questions)), [said[key] for key in keys])
        saved.unlink()
        lock.unlink()
    predictor.warn_of_cuts(
        outputs=sum(said[key].get("cut", False) for key in keys),
        contexts=sum(said[key].get("context_cut", False) for key in keys),
    )
    return len(keys)


def _refuse_to_replace(out: Path) -> None:
    if out.exists():
        raise OfaxError(f"{out} exists. Choose another --out, or delete it.")


def _key(predictor: Predictor, prompt: Prompt) -> str:
    """All that decides an answer. So a saved one is never taken for another model's or row's."""
    model, example = predictor.traits, prompt.example
    how = (predictor.digest, predictor.precision, predictor.decoding, model.max_new_tokens)
    asked: tuple[Any, ...] = (
        dict(model.temperatures),
        example.task,
        prompt.text,
        example.boxes,
        prompt.given_answer,
    )
    if prompt.own_instruction is not None:
        asked += (prompt.own_instruction,)
    content = (repr((how, asked)) + example.context).encode() + b"".join(example.pictures)
    return hashlib.sha256(content).hexdigest()


def _read_progress(path: Path) -> dict[str, dict[str, Any]]:
    """A crash can tear the last line, which is then dropped."""
    lines, _ = read_whole_lines(path)
    write_json_lines(path, lines)
    return {line["key"]: line for line in lines}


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
    added = {name: new for name, new in _COLUMNS.items() if any(name in each for each in said)}
    whole = [
        row | {new: each.get(name) for name, new in added.items()}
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
