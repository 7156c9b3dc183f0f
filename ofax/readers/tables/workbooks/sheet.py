"""A sheet's cells, whichever program stored them."""

import datetime
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ofax.readers.tables.workbooks.formats import as_shown


@dataclass(frozen=True)
class SheetCell:
    """A cell whose stored value is not what the sheet shows."""

    address: str
    stored: Any
    shown: Any
    problem: str | None = None
    """Why it cannot be used, and the remedy."""

    @classmethod
    def without_value(cls, address: str, holds: str, shown: str = "") -> "SheetCell":
        remedy = "Correct it in the spreadsheet, or empty the cell, and save the file again."
        return cls(address, None, shown, f"holds {holds}. {remedy}")

    @classmethod
    def of(cls, address: str, value: Any, number_format: str) -> Any:
        """The plain value, if that is how it looks."""
        if isinstance(value, float):
            value = float(f"{value:.15g}")  # A spreadsheet knows no more digits.
            value = int(value) if value.is_integer() else value
        is_date = isinstance(value, datetime.date | datetime.time)
        if not (is_date or type(value) in (int, float)):
            return value
        shown = as_shown(value, number_format)
        if shown is None:
            problem = f"has the format {number_format}, which ofax cannot apply. Store it as text."
            return cls(address, value, value, problem)
        return value if shown == str(value) else cls(address, value, shown)


@dataclass
class Sheet:
    """Only cells that hold something, since one stray cell can make a sheet a million rows long."""

    visible: bool
    rows: dict[int, dict[int, Any]] = field(default_factory=lambda: defaultdict(dict))
    """By row and column, both from 1."""
    merged: list[tuple[int, int, int]] = field(default_factory=list)
    """The column, first row and last row of each merged range."""

    def put(self, row: int, column: int, value: Any) -> None:
        if value is not None and str(value).strip():
            self.rows[row][column] = value
