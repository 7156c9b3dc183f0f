"""Opens a table of predictions, or an audit's list of doubtful labels, for a person to review."""

import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ofax.audits.doubts import LIST, Doubt, is_list, read_list
from ofax.common.files import exclusive
from ofax.errors import OfaxError
from ofax.evaluation.rows import hash_of
from ofax.jobs.settings import Correcting
from ofax.jobs.splits import Selection
from ofax.readers import PUBLISHED
from ofax.readers.assets import Assets
from ofax.readers.fields.columns import Remembered
from ofax.readers.questions import read_questions
from ofax.readers.rows import at_least_one
from ofax.readers.tables import as_sources
from ofax.records import Prediction
from ofax.review.cases import FIELDS, Case, Cases, from_table, key_of
from ofax.review.corrections import Corrections
from ofax.review.desk import Desk

if TYPE_CHECKING:
    from datasets_wds.dataset import ShardDataset

_TRIED_AT_START = 20
"""Rows. If one of them opens, the page names what is wrong with any other."""


@contextmanager
def open_review(source: Path, settings: Correcting) -> Iterator[tuple[Desk, Path]]:
    """With the table of corrections, which it holds against other servers."""
    if not source.exists():
        raise OfaxError(f"There is no {source}. Give the --out of `predict` or `audit labels`.")
    out = settings.out or (source if source.is_dir() else source.parent) / "corrections.jsonl"
    if out.suffix.lower() != ".jsonl":
        raise OfaxError(f"{out} must end in .jsonl. Choose another --out.")
    if out.resolve() == source.resolve():
        raise OfaxError(f"{out} is the input. Choose another --out.")
    busy = f"Another review is writing {out}. Open its page, or choose another --out."
    with exclusive(out.with_name(f".{out.name}.lock"), busy):
        cases = _from_list(source, settings) if is_list(source) else _from_table(source, settings)
        yield Desk(cases, Corrections(out, cases)), out


def _from_table(source: Path, settings: Correcting) -> Cases:
    reader = settings.reader(FIELDS, settings.box_format)
    reader.columns.remembered = next(Selection(settings.data).sharded_with(), Remembered({}, []))
    assets = Assets(as_sources(settings.images) or [source.parent])
    questions = at_least_one(read_questions([source], assets, reader), source)
    cases = from_table(questions, reader, _held_out_pictures(settings.data))
    problems = []
    for open_case in itertools.islice(cases.values(), _TRIED_AT_START):
        try:
            open_case()
            return cases
        except OfaxError as error:
            problems.append(error)
    raise OfaxError(f"{problems[0]}\nIf the pictures lie elsewhere, give --images.")


def _held_out_pictures(data: str | None) -> set[str]:
    """By record, since streaming imports torch, which takes longer than all the rest."""
    opened = Selection(data).open() if data else {}
    held_out = (dataset for (_, split), dataset in opened.items() if split != "train")
    shown = (pictures for dataset in held_out for pictures in dataset.pictures_by_record())
    return set(map(hash_of, filter(None, shown)))


def _from_list(source: Path, settings: Correcting) -> Cases:
    from sharding.record import id_hash

    audit = read_list(source)
    task = audit["task"]
    if task in PUBLISHED:
        raise OfaxError(
            f"{task} is read from its published files, so `shard --add` takes no corrections of "
            f"it. Leave the rows of {LIST} out of training, with --exclude."
        )
    opened = Selection(settings.data or audit["data"], task).open()
    places = {
        (split, hashed): (dataset, place)
        for (_, split), dataset in opened.items()
        for place, hashed in enumerate(dataset.id_hashes().tolist())
    }
    cases: Cases = {}
    for doubt in audit["rows"]:
        if found := places.get((doubt["split"], id_hash(doubt["id"]))):
            key = key_of(audit["identity"], doubt["split"], doubt["id"])
            cases[key] = functools.partial(_case, doubt, *found)
    if not cases:
        raise OfaxError(f"The shards have none of the rows in {source}. Give the audit's --data.")
    return cases


def _case(doubt: Doubt, dataset: "ShardDataset", place: int) -> Case:
    said = Prediction(
        doubt["id"],
        doubt["likelier"],
        doubt.get("explanation", ""),
        confidence=doubt["likelier_probability"],
        evidence=doubt.get("evidence"),
    )
    split = doubt["split"]
    return Case(dataset[place], said, split, split != "train", is_guess=doubt["too_weak"])
