"""Scores a user's own table that also holds a system's answers, as `ofax predict` writes one.

There `answer` and `explanation` are the right ones, and `predicted_answer` and
`predicted_explanation` the system's.
"""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath

from ofax.common.console import log
from ofax.errors import OfaxError, abridge
from ofax.evaluation.predictions import Row, make_row, picture_name
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import ANSWERS, QUESTION
from ofax.readers.fields.pictures import NAME_SEPARATOR, pictures_in
from ofax.readers.fields.row import TableRow
from ofax.readers.questions import naming
from ofax.records import Example, Prediction
from ofax.tasks import TASKS, get_task

SAID = ("predicted_answer", "predicted_explanation", "predicted_choice", "confidence")
TO_SCORE = (*QUESTION, *ANSWERS, "explanation", "id", *SAID)
UNNAMED_TASK = "table"
_HASHED = "sha256:"

Search = Callable[[Callable[[Example], bool]], Iterable[tuple[str, Example]]]
"""Gives each example that passes a test, with its split. The test sees no picture."""


def picture_label(image: bytes) -> str:
    """What stands in a table for a picture that has no name."""
    return _HASHED + hashlib.sha256(image).hexdigest()[:16]


def _picture(row: TableRow) -> str:
    labels = (picture_label(each.data) if each.data else each.name for each in pictures_in(row))
    return NAME_SEPARATOR.join(labels)


def by_own_answers(rows: Sequence[TableRow], reader: RowReader, task: str | None) -> list[Row]:
    """Takes the right answers and the references from the table."""
    ids = [row.one("id") or row.alias() for row in rows]
    if not all(ids) or len(set(ids)) < len(ids):
        ids = [f"{number:0{len(str(len(rows)))}}" for number in range(1, len(rows) + 1)]
    scored = []
    for row, row_id in zip(rows, ids, strict=True):
        own = row.one("task").lower()
        rules = get_task(own if own in TASKS else task or UNNAMED_TASK)
        asked = Example(
            row_id or "", rules.name, row.one("question"), choices=row.choices(), typed=True
        )
        answers = reader.answers(row)
        with naming(row):
            credits = {rules.given(asked, answer): 1.0 for answer in answers}
        example = dataclasses.replace(asked, answers=credits, explanations=row.explanations())
        picture = _picture(row)
        made = _with_what_was_said(example, row)
        scored.append(dataclasses.replace(made, image=picture or None, file=picture or None))
    answered = [row for row in scored if row.gold_answers or not row.labelled]
    if len(answered) < len(scored):
        log.warning(f"{len(scored) - len(answered):,} rows have no right answer, and are left out.")
    return answered


def _with_what_was_said(example: Example, row: TableRow) -> Row:
    rules = get_task(example.task)
    answer = row.one("predicted_answer")
    choice = row.one("predicted_choice")
    if example.task not in TASKS:  # A VCR model's answer only names a choice.
        answer = choice or answer
    elif answer not in rules.candidates(example):
        answer = rules.meant(answer)
    explanation = row.one("predicted_explanation").removeprefix("because ")
    said = Prediction(
        "", answer, explanation, "", confidence=confidence_in(row), choice=choice or None
    )
    columns = {**example.columns, **row.other_cells(TO_SCORE)}
    return dataclasses.replace(make_row(example, said), text=None, columns=columns or None)


def confidence_in(row: TableRow) -> float | None:
    """Another program's may be on a scale of its own, and is then not used."""
    with suppress(ValueError):
        if 0 <= (value := float(row.one("confidence"))) <= 1:
            return value
    return None


@dataclass(frozen=True)
class _Known:
    """An example of the data, with its picture's hash in place of the picture."""

    split: str
    example: Example
    picture: str | None


def by_the_data(rows: Sequence[TableRow], search: Search, split: str | None) -> list[Row]:
    """Takes the right answers from the shards. Only rows of `split` count, if it is given."""
    first = rows[0]
    lacking = [field for field in ("image", "question") if field not in first.headers]
    if lacking and not (first.one("id") or first.alias()):
        raise OfaxError(
            f"{first.origin}: without an id, a row is found by its picture and question, and the "
            f"{lacking[0]} is missing. {first.hint(lacking[0])}"
        )
    index = _index(rows, search)
    matched: dict[tuple[str, str, str], Row] = {}
    unknown = []
    taken: set[int] = set()
    for row in rows:
        matches = _matches(row, index)
        wanted = [known for known in matches if split in (None, known.split)] or matches
        if len({(known.example.task, known.split, known.picture) for known in wanted}) > 1:
            raise OfaxError(f"{row.origin} fits several rows of the data. Give --task and --split.")
        if not wanted:
            unknown.append(row.origin)
            continue
        # Where the data asks one question twice, so may the table.
        known = next((each for each in wanted if id(each) not in taken), wanted[0])
        taken.add(id(known))
        made = dataclasses.replace(_with_what_was_said(known.example, row), image=known.picture)
        matched.setdefault((known.split, made.task, made.id), made)
    if unknown:
        raise OfaxError(
            f"The data lacks {len(unknown):,} of the rows. Check --data and --task, or leave out "
            f"--data to score by the table's own answers.{abridge(unknown)}"
        )
    if repeats := len(rows) - len(matched):
        log.warning(f"{repeats:,} rows repeat an earlier one, and count once.")
    return _of_split(matched, split)


def _index(rows: Sequence[TableRow], search: Search) -> dict[tuple[str, str], list[_Known]]:
    """The examples that could be meant: by their id, and by each name for their picture."""
    ids = {row.one("id") or row.alias() for row in rows}
    questions = {_letters(row.one("question")) for row in rows}
    index: dict[tuple[str, str], list[_Known]] = {}
    for split, example in search(lambda e: e.id in ids or _letters(e.question) in questions):
        known = _Known(split, example.with_pictures(()), picture_name(example))
        names = {
            _base_name(example.file),
            NAME_SEPARATOR.join(map(picture_label, example.pictures)),
        }
        if example.image:
            names.discard("")
        for key in (("id", example.id), *(("picture", name) for name in names)):
            index.setdefault(key, []).append(known)
    return index


def _matches(row: TableRow, index: dict[tuple[str, str], list[_Known]]) -> list[_Known]:
    """By id if that is the same question, or else by picture, question and choices."""
    question = _letters(row.one("question"))
    picture = _picture(row)
    with_id = index.get(("id", row.one("id") or row.alias() or ""), [])
    found = [known for known in with_id if question in ("", _letters(known.example.question))]
    if not found:
        asked = (question, *map(_letters, row.choices()))
        found = [
            known
            for known in index.get(("picture", _base_name(picture)), [])
            if tuple(map(_letters, (known.example.question, *known.example.choices))) == asked
        ]
    cells = {_letters(str(cell)) for cell in row.raw.values.values() if isinstance(cell, str)}
    found = [known for known in found if _letters(known.example.context) in cells] or found
    # Ids may start again in each split, and files in two folders may have one name.
    found = [known for known in found if known.example.file == picture] or found
    return [known for known in found if known.example.task == row.one("task").lower()] or found


def _of_split(matched: dict[tuple[str, str, str], Row], split: str | None) -> list[Row]:
    counts = Counter(place for place, *_ in matched)
    held = ", ".join(f"{count:,} of {place}" for place, count in counts.items())
    if split is None and len(counts) > 1:
        log.warning(f"The rows are of several splits: {held}. To score one, give --split.")
    elif split is not None and set(counts) != {split}:
        log.warning(f"The rows are {held}. Only those of {split} are scored.")
    return [row for (place, *_), row in matched.items() if split in (None, place)]


def _letters(text: str) -> str:
    """A dataset may space and end a text otherwise than a person types it."""
    return "".join(text.split()).rstrip(".?").casefold()


def _base_name(file: str) -> str:
    names = file.replace("\\", "/").split(NAME_SEPARATOR)
    return NAME_SEPARATOR.join(PurePosixPath(name).name for name in names)
