"""Keeps each row's slow scores beside an evaluation's predictions.

An entry's key is a hash of the metric and of the very texts that it scored. So no edit of the
predictions, and no other metric, can be given a stale score.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from ofax.common.console import log
from ofax.common.journal import Journal

T = TypeVar("T")

ROW_SCORES = ".row-scores.json"


class RowScores:
    """Without a folder, or where it cannot be written, everything is computed anew."""

    def __init__(self, folder: Path | None) -> None:
        self._entries = Journal(folder / ROW_SCORES if folder else None)

    def get(
        self,
        metric: str,
        rows: Sequence[T],
        compute: Callable[[list[T]], Sequence[Any]],
        *,
        quiet: bool = False,
    ) -> list[Any]:
        """`compute` gets the rows that are not known, and gives a JSON value for each."""
        keys = [hashlib.sha256(json.dumps([metric, row]).encode()).hexdigest()[:24] for row in rows]
        unknown = {
            key: row for key, row in zip(keys, rows, strict=True) if key not in self._entries
        }
        if unknown:
            if len(unknown) > 1 and not quiet:
                log.info(f"Scoring {len(unknown):,} texts: {metric.partition(':')[0]}")
            values = compute(list(unknown.values()))
            with suppress(OSError):
                self._entries.add(dict(zip(unknown, values, strict=True)))
        return [self._entries[key] for key in keys]
