"""Finds the same question in two places: in results and in the data, or in two systems' results."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from ofax.errors import OfaxError
from ofax.evaluation.rows import Row
from ofax.readers.fields.pictures import NAME_SEPARATOR
from ofax.tasks.sameness import same_answer

NUMBERED = "row "
"""Starts an id that only gives a row's place in its table."""
_HASH = re.compile("[0-9a-f]{16}")


def letters(text: str) -> str:
    """A dataset may space and end a text otherwise than a person types it."""
    return "".join(text.split()).rstrip(".?").casefold()


def _paths(row: Row) -> list[PurePosixPath]:
    return list(map(PurePosixPath, row.example.file.replace("\\", "/").split(NAME_SEPARATOR)))


def _file_name(row: Row) -> str:
    return NAME_SEPARATOR.join(path.stem for path in _paths(row))


def _hash(row: Row) -> str:
    return row.picture if row.picture and _HASH.fullmatch(row.picture) else ""


def _agree(first: object, second: object) -> bool:
    """What one side does not state cannot disagree."""
    return not (first and second) or first == second


def _same_question(first: Row, second: Row) -> bool:
    picture = _hash if _hash(first) and _hash(second) else _file_name
    questions = (letters(row.example.question) for row in (first, second))
    contexts = (letters(row.example.context) for row in (first, second))
    return _agree(picture(first), picture(second)) and _agree(*questions) and _agree(*contexts)


def _details(row: Row) -> tuple[tuple[str, ...], str]:
    return tuple(sorted(map(letters, row.example.choices))), letters(row.example.context)


def _same_truth(first: Row, second: Row) -> bool:
    ours, theirs = (row.example.answers.items() for row in (first, second))
    alike = sum(any(n == m and same_answer(a, b) for b, m in theirs) for a, n in ours)
    references = (list(map(letters, row.references)) for row in (first, second))
    return (not (ours and theirs) or alike == len(ours) == len(theirs)) and _agree(*references)


def _keys(row: Row) -> tuple[Hashable, ...]:
    """What it asks, with its choices and context, and then without them."""
    pictures = [name for name in (_hash(row), row.example.file, _file_name(row)) if name] or [""]
    asked = [(picture, letters(row.example.question)) for picture in pictures]
    return (*((*key, _details(row)) for key in asked), *asked)


def matches(rows: Iterable[Row], known: Sequence[Row]) -> Iterator[tuple[list[Row], list[Row]]]:
    """Rows that cannot be told apart, with the known rows that they fit.

    A row is found by its id if that is the same question, or else by what it asks.
    """
    index: dict[Hashable, list[Row]] = defaultdict(list)
    for each in known:
        for key in (each.id, *_keys(each)):
            index[key].append(each)
    contexts = {letters(each.example.context) for each in known} - {""}
    by_id: dict[Hashable, tuple[list[Row], list[Row]]] = {}
    others: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        is_numbered = row.id.startswith(NUMBERED)
        found = [] if is_numbered else [k for k in index[row.id] if _same_question(row, k)]
        if found := _likeliest(row, found):
            by_id.setdefault(id(found[0]), ([], found))[0].append(row)
        elif is_numbered or (row.example.question and (_hash(row) or _file_name(row))):
            row = _with_context(row, contexts)
            others[_keys(row), row.example.file, row.split, row.task].append(row)
        else:
            yield [row], []
    yield from by_id.values()
    for alike in others.values():
        fitting = (_asking_the_same(alike[0], index[key]) for key in _keys(alike[0]))
        free = [each for each in next(filter(None, fitting), []) if id(each) not in by_id]
        yield alike, _likeliest(alike[0], free)


def _with_context(row: Row, contexts: Collection[str]) -> Row:
    """A table may hold it under any name."""
    cells = (cell for cell in row.example.columns.values() if isinstance(cell, str))
    context = row.example.context or next((c for c in cells if letters(c) in contexts), "")
    return replace(row, example=replace(row.example, context=context))


def _asking_the_same(row: Row, known: Iterable[Row]) -> list[Row]:
    alike = (each for each in known if _same_question(row, each))
    return [each for each in alike if all(map(_agree, _details(row), _details(each)))]


def _likeliest(row: Row, found: list[Row]) -> list[Row]:
    """Files in two folders may have one name, and ids may start again in each split or task."""
    found = [each for each in found if each.example.file == row.example.file] or found
    found = [each for each in found if each.split == row.split] or found
    return [each for each in found if each.task == row.task] or found


def in_common(runs: Sequence[Sequence[Row]]) -> list[list[Row]]:
    """Of each run of one task, the rows that all of them hold, in the first one's order."""
    if all(_paths(row)[0].parent.name for rows in runs for row in rows):
        depth = max(map(_telling_depth, runs))
        runs = [[_named_with_folders(row, depth) for row in rows] for rows in runs]
    first = runs[0]
    paired = [{row.id: row for row in first}, *(_paired(rows, first) for rows in runs[1:])]
    shared = [row.id for row in first if all(row.id in each for each in paired)]
    return [[each[key] for key in shared] for each in paired]


def _path_end(row: Row, depth: int) -> str:
    return NAME_SEPARATOR.join(":".join(path.parts[-depth:]) for path in _paths(row))


def _telling_depth(rows: Sequence[Row]) -> int:
    """How many of their paths' last parts tell the pictures apart. One folder always counts, since
    north/1.png is not south/1.png. Above those, two machines may keep the pictures anywhere.
    """
    files = len({tuple(_paths(row)) for row in rows})
    longest = max((len(path.parts) for row in rows for path in _paths(row)), default=2)
    telling = (n for n in range(2, longest) if len({_path_end(row, n) for row in rows}) == files)
    return next(telling, longest)


def _named_with_folders(row: Row, depth: int) -> Row:
    return replace(row, example=replace(row.example, file=_path_end(row, depth)))


def _paired(rows: Sequence[Row], known: Sequence[Row]) -> dict[str, Row]:
    """By the id of the known row that each one is. Rows that ask the same pair in their order."""
    paired: dict[str, Row] = {}
    for alike, fitting in matches(rows, known):
        if fitting and len(fitting) != len(alike):
            raise OfaxError(
                f"{alike[0].origin}: {len(alike):,} row(s) here and {len(fitting):,} in the other "
                "file cannot be told apart. Give both a column id, or --column image=NAME."
            )
        for each, row in zip(fitting, alike, strict=False):
            if not _same_truth(each, row):
                raise OfaxError(
                    f"{each.origin} and {row.origin} give one question different right answers or "
                    "references. Give --data the shards by which to score both."
                )
            paired[each.id] = row
    return paired
