"""A task of the user's own: a table of image, question, answer and explanation."""

import ast
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ofax.console import log
from ofax.errors import OfaxError
from ofax.readers.assets import Assets
from ofax.readers.layouts import files_in, split_named, split_of
from ofax.readers.rows import (
    UNSPLIT,
    Fields,
    Row,
    at_least_one,
    is_number,
    json_line_rows,
    json_rows,
)
from ofax.records import Box, Example, checked_box
from ofax.tasks import TASKS
from ofax.text import field_key, open_text, parse_json, read_table

_REQUIRED = {
    "image": (
        "image",
        "image path",
        "image file",
        "image name",
        "file",
        "file name",
        "photo",
        "picture",
    ),
    "question": ("question",),
    "answer": ("answer", "answers"),
    "explanation": ("explanation", "explanations", "rationale", "rationales", "reason"),
}
_OPTIONAL = {
    "id": ("id",),
    "split": ("split",),
    "choices": ("choices", "options"),
    "boxes": ("boxes",),
}
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_LIST = re.compile(r"""\s*\[\s*(["']|[-\d.,\s]*\]\s*$)""")


def read(task: str, sources: Sequence[Path], assets: Assets, split: str | None) -> Iterator[Row]:
    below = [path for source in sources for path in source.glob("*/") if split_named(path.name)]
    paths = files_in(sources, _SUFFIXES) or files_in(sorted(below), _SUFFIXES)
    # One folder called dev or test is more likely a place of work than a split.
    by_folder = len({split_named(path.parent.name) for path in paths} - {None}) > 1
    if not paths:
        raise OfaxError(
            f"{task} is none of the built-in tasks ({', '.join(TASKS)}), and {sources[0]} holds no "
            "CSV, JSON Lines or Parquet file to make it from."
        )
    for path in paths:
        named = split or split_of(path) or (split_named(path.parent.name) if by_folder else None)
        log.info(
            f"{path}: a table of the task {task}. Rows without a split of their own "
            + (f"go to {named}." if named else "are divided by image.")
        )
        for fields in at_least_one(_rows(path), path):
            own_split = named or UNSPLIT
            if "split" in fields.values and not split:
                own_split = split_named(fields.text("split")) or fields.refuse(
                    "split", "train, val or test"
                )
            image = _image(fields, assets)
            if by_folder and (path.parent / image).is_file():  # Each folder may have a 1.jpg.
                image = f"{path.parent.name}/{image}"
            yield Row(
                own_split, _example(task, fields, image), image, fields.origin, id_within_split=True
            )


def _rows(path: Path) -> Iterator[Fields]:
    with path.open("rb") as file:
        if file.read(4) == b"PAR1":
            return map(_renamed, _parquet_rows(path))
    with open_text(path) as text:
        opening = re.match(r'\s*(\[(?=\s*[\[\]{])|\{(?=\s*"))', text.read(1 << 12))
    if opening:
        return map(_renamed, json_rows(path) if opening[1] == "[" else json_line_rows(path))
    return (
        Fields(cells, f"{path}, line {line}")
        for line, cells in read_table(path, _REQUIRED, _OPTIONAL)
    )


def _parquet_rows(path: Path) -> Iterator[Fields]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=64)
        for number, values in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Fields(values, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise OfaxError(f"{path} is not a whole Parquet file ({error}). Export it again.") from None


def _renamed(fields: Fields) -> Fields:
    values = {}
    for name, spellings in {**_REQUIRED, **_OPTIONAL}.items():
        keys = [key for key in fields.values if field_key(key) in map(field_key, spellings)]
        if len(keys) > 1:
            raise OfaxError(
                f"{fields.origin}: both {keys[0]} and {keys[1]} could be the {name}. Remove one."
            )
        if keys:
            values[name] = fields.values[keys[0]]
    return Fields(values, fields.origin)


def _image(fields: Fields, assets: Assets) -> str:
    """A file's name. Parquet may hold the bytes themselves, as Hugging Face datasets do."""
    value = fields.get("image")
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return assets.keep(value)
    return Fields({"image": value}, fields.origin).text("image")


def _written_list(fields: Fields, name: str) -> Any:
    """In JSON, or as pandas writes one. Python would join NumPy's ['a' 'b'] into one text."""
    text = fields.text(name)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if not re.search(r"""['"]\s+['"]""", text):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
    return fields.refuse(name, 'a whole list with commas, like ["two", "2"]')


def _several(fields: Fields, name: str, separator: str | None = None) -> tuple[str, ...]:
    """A list, one value, or in a cell a written list. Numbers and truth values become words."""
    value = fields.get(name)
    if isinstance(value, str) and _LIST.match(value):
        value = _written_list(fields, name)
    elif isinstance(value, str) and separator:
        value = value.split(separator)

    def spelt(item: Any) -> Any:
        if isinstance(item, bool):
            return "yes" if item else "no"
        return str(int(item) if item == int(item) else item) if is_number(item) else item

    items = [] if value is None else value if isinstance(value, list) else [value]
    return tuple(filter(None, Fields({name: list(map(spelt, items))}, fields.origin).texts(name)))


def _boxes(fields: Fields, text: str) -> dict[str, Box]:
    value = fields.get("boxes") or {}
    if isinstance(value, str):
        value = parse_json(value, f"{fields.origin}, boxes") if value.strip() else {}
    if not isinstance(value, Mapping):
        fields.refuse("boxes", 'named boxes in pixels, like {"dog0": [10, 20, 110, 220]}')
    try:  # Parquet gives every row every name, with None where it has no such box.
        return {
            name: checked_box(name, box, text)
            for name, box in sorted(value.items())
            if box is not None
        }
    except OfaxError as error:
        raise OfaxError(f"{fields.origin}: {error}") from None


def _example(task: str, fields: Fields, image: str) -> Example:
    question, choices = fields.text("question"), _several(fields, "choices", "|")
    answers, explanations = _several(fields, "answer"), _several(fields, "explanation")
    if any("because" in answer.lower().split() for answer in answers):
        fields.refuse("answer", 'a text without the word "because", which starts the explanation')
    if not (answers and explanations):
        fields.refuse("explanation" if answers else "answer", "a text that is not empty")
    if choices:
        spelling = {choice.casefold(): choice for choice in choices}
        if not all(answer.casefold() in spelling for answer in answers):
            fields.refuse("answer", f"one of the row's choices: {' | '.join(choices)}")
        answers = tuple(spelling[answer.casefold()] for answer in answers)
    else:
        answers = tuple(answer.lower() for answer in answers)  # Or "Yes" would not match "yes".
    example = Example(
        id="",
        task=task,
        question=question,
        choices=choices,
        boxes=_boxes(fields, " ".join([question, *choices, *explanations])),
        answers=dict.fromkeys(answers, 1.0),
        explanations=tuple(re.sub(r"(?i)^because\s+", "", text) for text in explanations),
    )
    if "id" in fields.values:
        return dataclasses.replace(example, id=fields.id("id"))
    content = repr((image, question, choices, answers, example.explanations, example.boxes))
    return dataclasses.replace(example, id=hashlib.sha256(content.encode()).hexdigest()[:12])
