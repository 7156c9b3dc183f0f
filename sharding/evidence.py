"""Checks on a task's boxes that need their pictures, or all of the rows."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator

from ofax.common.images import upright_size
from ofax.errors import OfaxError, abridge, naming
from ofax.readers.assets import Assets
from ofax.readers.fields.evidence import FORMATS_IN_WORDS
from ofax.readers.rows import Dropped, Row
from ofax.records import lacking_phrases
from sharding.spool import Spool

WITH_BOXES = "json_extract(body, '$.evidence') != '{}'"
WITH_NOTHING = "json_extract(body, '$.evidence') = '{}'"
WITH_MODELS_BOXES = "json_extract(body, '$.model_evidence') != '{}'"
_ENOUGH_ROWS = 5
_CLEARLY_LARGER = 200


def with_evidence(
    rows: Iterable[Row | Dropped], assets: Assets, earlier_format: str | None
) -> Iterator[Row | Dropped]:
    """With their boxes in pixels. `earlier_format` is that of the shards that they are added to."""

    @functools.lru_cache(64)
    def size_of(name: str) -> tuple[int, int] | None:
        try:
            return upright_size(assets.read(name))
        except OfaxError:
            return None  # The check of the pictures names it.

    in_a_corner: list[bool] = []
    for row in rows:
        if isinstance(row, Dropped) or row.evidence is None:
            yield row
            continue
        names = (row.image_name,) if isinstance(row.image_name, str) else row.image_name
        size = size_of(names[0]) if names else None
        with naming(row.origin):
            if row.evidence.boxes and not names:
                raise OfaxError("it has evidence, and no picture. Take the boxes out.")
            if row.evidence.is_guessed and earlier_format not in (None, "corners"):
                raise OfaxError(
                    f"the task's first boxes were {earlier_format}. Say what these are, with "
                    f"--box-format {earlier_format} or --box-format corners."
                )
            evidence = row.evidence.in_pixels(size) if size else {}
        if size and row.evidence.is_guessed and max(size) >= _CLEARLY_LARGER:
            in_a_corner.append(all(max(box) <= 100 for own in evidence.values() for box in own))
        if row.is_models_evidence:
            example = dataclasses.replace(row.example, model_evidence=evidence, canvas=size)
        else:
            example = dataclasses.replace(row.example, evidence=evidence, canvas=size)
        yield dataclasses.replace(row, example=example)
    if len(in_a_corner) >= _ENOUGH_ROWS and all(in_a_corner):
        raise OfaxError(
            "No box goes past 100, in pictures that are far larger, so they may be in percent. Say "
            f"what they are, with --box-format: corners is pixels; {FORMATS_IN_WORDS}."
        )


def refuse_lacking_phrases(spool: Spool) -> None:
    """This follows --add, since a row may get its boxes later than its reason."""
    problems = []
    for row in spool.each("rows", f"NOT untouched AND {WITH_BOXES}"):
        evidence = row.example.evidence or {}
        reasons = row.example.explanations or (row.example.model_explanation,)
        if lacking := min((lacking_phrases(evidence, reason) for reason in reasons), key=len):
            problems.append(f"{row.origin}: its reason lacks the phrase {lacking[0]!r:.80}")
    if problems:
        raise OfaxError(
            f"In {len(problems):,} row(s), a box is for words that the explanation does not have:"
            f"{abridge(problems)}\nName each box by words of its row's explanation, or give "
            "--ignore-column for the boxes' column."
        )
