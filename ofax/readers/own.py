"""A task of the user's own: a table of image, question, answer and explanation."""

import dataclasses
import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.readers.assets import NO_PICTURE, Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.pictures import asset_names, names_of, pictures_in, refuse_other_pictures
from ofax.readers.fields.row import TableRow
from ofax.readers.reviewed import ACCEPTED
from ofax.readers.rows import OUTDATED_EXPLANATION, UNSPLIT, Dropped, Row, at_least_one
from ofax.readers.split_names import split_named
from ofax.readers.tables import find_tables
from ofax.readers.tables.chats import Turn
from ofax.readers.tables.label_studio import Annotation
from ofax.readers.tables.table import Table
from ofax.records import Example
from ofax.tasks.sameness import same_answer
from ofax.tasks.spelling import variant_key

_UNCHECKED = "rows that `predict` answered and nobody checked, since their answer is empty"


def read(
    task: str, sources: Sequence[Any], assets: Assets, split: str | None, reader: RowReader
) -> Iterator[Row | Dropped]:
    """`split` overrules those that the rows and the files' names give."""
    by_name: dict[str | None, str] = {}
    for table in find_tables(sources, reader.required("image", "question")):
        named = split or table.split()
        first = None
        ways: dict[str, None] = {}
        has_picture_column = False
        likely_splits = _LikelySplits()
        for row in reader.read(at_least_one(table.rows, table.name), table.name):
            first = first or row
            ways.setdefault(_describe_splits(row, split, named))
            has_picture_column |= "image" in row.headers
            if split is None and "split" not in row.headers:
                by_name.setdefault(named, table.name)
            found = _row(task, row, reader, table, assets, split or _split(row, named))
            if isinstance(found, Row) and found.split == UNSPLIT:
                likely_splits.see(found.example, row.ignored)
            if isinstance(found, Row) and split:
                found = dataclasses.replace(found, fields=frozenset([*row.headers, "split"]))
            yield found
        log.info(f"{table.name}: {' For other rows, '.join(ways)}")
        if first and not (has_picture_column or reader.optional_pictures):
            raise OfaxError(f"{first.origin}: the image is missing. {first.hint('image')}")
        likely_splits.refuse(table)
    reader.columns.require_ignored()
    if None in by_name and "train" in by_name:
        raise OfaxError(
            f"{by_name['train']} is the train split, and the name of {by_name[None]} gives none. "
            "Put train, val or test in that name, or give its rows a column split."
        )


def _describe_splits(row: TableRow, stated: str | None, named: str | None) -> str:
    if stated is None and "split" in row.headers:
        return f"the column {row.header('split')} gives the splits."
    return f"its rows are of {named}." if named else "it gives no splits."


def _split(row: TableRow, named: str | None) -> str:
    if "split" not in row.headers:
        return named or UNSPLIT
    return split_named(row.one("split")) or row.refuse("split", "train, val or test")


class _LikelySplits:
    """Finds a column of another name that says train and test. Drawing splits would ignore it."""

    def __init__(self) -> None:
        self._named: dict[str, set[str | None]] = defaultdict(set)

    def see(self, example: Example, ignored: Collection[Any]) -> None:
        for name, cell in example.columns.items():
            if (
                name not in ignored
                and isinstance(cell, str)
                and cell.strip()
                and None not in self._named[name]
            ):
                self._named[name].add(split_named(cell))

    def refuse(self, table: Table) -> None:
        for name, splits in self._named.items():
            if None not in splits and len(splits) > 1:
                raise OfaxError(
                    f"{table.name}: the column {name} names splits. To keep to them, give "
                    f"--column split={name}. To draw new ones, give --ignore-column {name}."
                )


def _awaits_annotation(row: TableRow) -> bool:
    return isinstance(row.raw, Annotation) and not row.raw.is_submitted


def _row(
    task: str, row: TableRow, reader: RowReader, table: Table, assets: Assets, split: str
) -> Row | Dropped:
    asked = row.asked(task)
    answers = reader.answers(row)
    if not answers and "predicted_answer" in row.headers:
        return Dropped(_UNCHECKED)
    if not answers and split != "test" and _awaits_annotation(row):
        return Dropped("nobody has submitted its task in Label Studio")
    if not answers and split != "test":
        hint = "Fill it in, or take the row out." if "answer" in reader.used else row.hint("answer")
        raise OfaxError(f"{row.origin}: only a row of the test split may lack its answer. {hint}")
    pictures = pictures_in(row)
    names = asset_names(row, pictures, table, assets)
    if "image" in row.headers or reader.optional_pictures:
        refuse_other_pictures(row, names, assets)
    if not names and not reader.optional_pictures:
        names = [NO_PICTURE]  # Sharding lists it with the pictures that cannot be read.
    if asked.boxes and not names:
        raise OfaxError(f"{row.origin}: it has boxes, and no picture. Take the boxes out.")
    image_name = names[0] if len(names) == 1 else tuple(names)
    explanations = row.explanations()
    evidence = row.evidence(reader.box_format)
    accepted = "" if explanations else next(iter(row.explanations("accepted_explanation")), "")
    accepted_evidence = None if evidence else row.evidence(reader.box_format, "accepted_evidence")
    columns = row.other_cells(reader.fields)
    if scores := row.explanation_scores():
        columns.setdefault("explanation_scores", scores)
    if _argues_for_the_prediction(row, answers):
        columns[OUTDATED_EXPLANATION] = list(explanations)
        explanations = ()
        evidence = None
    example = dataclasses.replace(
        asked,
        id=row.own_id() or _hashed_id(image_name, asked, answers, explanations),
        answers=dict.fromkeys(answers, 1.0),
        explanations=explanations,
        model_explanation=accepted,
        labelled_by=ACCEPTED if accepted else "",
        file=names_of(pictures),
        columns=columns,
    )
    return Row(
        split,
        example,
        image_name,
        row.origin,
        id_within_split=True,
        may_share_id=isinstance(row.raw, Turn),
        alias=row.alias(),
        chat=row.raw.chat if isinstance(row.raw, Turn) else None,
        fields=frozenset(row.headers),
        evidence=evidence or accepted_evidence,
        is_models_evidence=accepted_evidence is not None,
    )


def _argues_for_the_prediction(row: TableRow, answers: tuple[str, ...]) -> bool:
    """A person has copied the model's reply, and has then corrected its answer alone."""
    if not {"predicted_answer", "predicted_explanation"} <= row.headers.keys():
        return False
    is_copied = row.explanations() == row.explanations("predicted_explanation") != ()
    said = row.one("predicted_answer")
    return is_copied and not any(same_answer(said, answer, row.choices()) for answer in answers)


def _hashed_id(
    image_name: str | tuple[str, ...],
    asked: Example,
    answers: tuple[str, ...],
    explanations: tuple[str, ...],
) -> str:
    """Fingerprints depend on this spelling."""
    answers = answers if asked.choices else tuple(map(variant_key, answers))
    content = repr((image_name, asked.question, asked.choices, answers, explanations, asked.boxes))
    return hashlib.sha256((content + asked.context + asked.instruction).encode()).hexdigest()[:12]
