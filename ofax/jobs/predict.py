"""Opening a model to ask it, and having it answer every row of a table."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ofax.common.console import log, progress
from ofax.common.files import exclusive, write_json_lines, write_text
from ofax.common.text import format_table
from ofax.errors import OfaxError
from ofax.jobs import Location, as_flags, job
from ofax.jobs.shard import as_sources
from ofax.models.options import Asking
from ofax.predict import Predictor, by_field, describe_cut, make_example, make_prompt
from ofax.readers.assets import Assets
from ofax.readers.own.questions import Asked, read_questions
from ofax.records import Prompt

_COLUMNS = {
    "answer": "predicted_answer",
    "explanation": "predicted_explanation",
    "confidence": "confidence",
    "choice": "predicted_choice",
    "probabilities": "probabilities",
}
_ROWS_PER_SAVE = 64


def load(model: Location, *, precision: str = "auto", **settings: Any) -> Predictor:
    """Opens a model folder, a published checkpoint, a hub id or `models:/name@alias`.

    `settings` are the flags that say how to open it, and how to decode unless a question says.
    """
    return Predictor.load(
        Asking.parse(as_flags({"model": model, "precision": precision, **settings}))
    )


def task_for(predictor: Predictor, stated: str | None) -> str:
    if task := stated or predictor.only_task:
        return task
    raise OfaxError(f"Say what is asked, with --task: one of {', '.join(predictor.tasks)}.")


@job()
def predict_table(
    *,
    model: Location,
    input: Location,
    out: Path,
    task: str | None = None,
    images: Iterable[Location] | None = None,
    column: Mapping[str, str] | None = None,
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
    saved = out.with_name(f".{out.name}.progress")
    if out.exists() and not saved.exists():
        raise OfaxError(f"{out} exists. Choose another --out, or delete it.")
    asking = Asking.parse(as_flags({"model": model, "precision": precision, **settings}))
    assets = Assets(as_sources(images) or [source if source.is_dir() else source.parent])
    rows = list(read_questions([source], assets, column or {}))
    for row in rows:
        if taken := set(row.cells) & set(_COLUMNS.values()):
            raise OfaxError(f"{source} has a column {taken.pop()}, as predictions do. Rename it.")
    predictor = Predictor.load(asking, with_digest=True)

    def prompt(row: Asked) -> Prompt:
        try:
            cells = by_field(row.cells)
            predictor.check_task(name := task_for(predictor, cells.get("task") or task))
            example = make_example(
                assets.read(row.image), row.question, name, row.choices, row.boxes
            )
            return make_prompt(example, cells.get("givenanswer") or answer)
        except OfaxError as error:
            raise OfaxError(f"{row.origin}: {error}") from None

    keys = [
        _key(predictor, prompt(row)) for row in progress("checking", iterable=rows, leave=False)
    ]
    with exclusive(lock := saved.with_suffix(".lock"), f"Another job is writing {out}."):
        said = _read_progress(saved)
        todo = list(
            {key: row for key, row in zip(keys, rows, strict=True) if key not in said}.items()
        )
        if done := sum(key in said for key in keys):
            log.info(f"{done:,} of {len(rows):,} rows were answered before.")
        step = max(_ROWS_PER_SAVE, batch_size or predictor.batch_size)
        with saved.open("a") as file, progress("answering", len(todo), unit=" rows") as bar:
            for some in (dict(todo[start : start + step]) for start in range(0, len(todo), step)):
                new = predictor.complete(list(map(prompt, some.values())), batch_size)
                for key, prediction in zip(some, new, strict=True):
                    said[key] = {"key": key, **prediction.as_json()}
                    file.write(json.dumps(said[key]) + "\n")
                file.flush()
                os.fsync(file.fileno())
                bar.update(len(some))
        _write(out, rows, [said[key] for key in keys])
        saved.unlink()
        lock.unlink()
    if cut := sum(said[key].get("cut", False) for key in keys):
        log.warning(describe_cut(cut, predictor.model.max_new_tokens))
    return len(rows)


def _key(predictor: Predictor, prompt: Prompt) -> str:
    """All that decides an answer. So a saved one is never taken for another model's or row's."""
    model, example = predictor.model, prompt.example
    how = (predictor.digest, predictor.precision, predictor.decoding, model.max_new_tokens)
    asked = (
        dict(model.temperatures),
        example.task,
        prompt.text,
        example.boxes,
        prompt.given_answer,
    )
    return hashlib.sha256(repr((how, asked)).encode() + example.image).hexdigest()


def _read_progress(path: Path) -> dict[str, dict[str, Any]]:
    """A crash can tear the last line, which is then dropped."""
    data = path.read_bytes().partition(b"\0")[0] if path.exists() else b""
    lines = [json.loads(line) for line in data[: data.rfind(b"\n") + 1].splitlines()]
    write_json_lines(path, lines)
    return {line["key"]: line for line in lines}


def _write(out: Path, rows: Sequence[Asked], said: Sequence[Mapping[str, Any]]) -> None:
    added = {name: new for name, new in _COLUMNS.items() if any(name in each for each in said)}
    whole = [
        row.cells | {new: each.get(name) for name, new in added.items()}
        for row, each in zip(rows, said, strict=True)
    ]
    if out.suffix.lower() == ".jsonl":
        write_json_lines(out, whole)
        return
    header = [*dict.fromkeys(name for row in rows for name in row.cells), *added.values()]
    write_text(out, format_table(header, ([_cell(row.get(n)) for n in header] for row in whole)))


def _cell(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
