"""The table of corrections. It is all that a review stores, and is whole after every decision."""

import hashlib
import json
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from ofax.common.files import atomic_file, write_text
from ofax.common.images import check_image
from ofax.common.text import read_json_lines
from ofax.errors import OfaxError
from ofax.readers.fields.columns import QUESTION
from ofax.readers.fields.pictures import NAME_SEPARATOR
from ofax.readers.reviewed import HOW_ANSWERED, REVIEW_OF, REVIEWED_AT
from ofax.records import Example
from ofax.review.decisions import Cells


class Corrections:
    def __init__(self, path: Path, current: Collection[str]) -> None:
        """`current` are the keys of the rows under review. It may hold other reviews' too."""
        self.path = path
        self._current = current
        self._lines: dict[str, str] = {}
        self._keys: dict[str, str] = {}
        """By what the row asks."""
        for number, row in read_json_lines(path) if path.exists() else ():
            if not (isinstance(row, dict) and {REVIEW_OF, HOW_ANSWERED, "answer"} <= row.keys()):
                raise OfaxError(
                    f"{path}, line {number}: no review wrote this. Choose another --out."
                )
            self._lines[row[REVIEW_OF]] = _line(row)
            self._keys[_asked(row)] = row[REVIEW_OF]

    def __contains__(self, key: str) -> bool:
        return key in self._lines

    def get(self, key: str) -> Cells | None:
        return json.loads(self._lines[key]) if key in self._lines else None

    def revision(self, key: str) -> str:
        """Changes whenever the row does."""
        return hashlib.sha256(self._lines.get(key, "").encode()).hexdigest()[:16]

    def put(self, key: str, example: Example, cells: Cells) -> None:
        """It replaces an earlier review's decision on the same question about the same pictures."""
        copies = self._copy_pictures(example)
        row = {"image": copies[0] if len(copies) == 1 else copies, **cells, REVIEW_OF: key}
        row[REVIEWED_AT] = datetime.now(UTC).isoformat(timespec="microseconds")
        lines = self._lines | {key: _line(row)}
        if (twin := self._keys.get(_asked(row), key)) != key and twin not in self._current:
            lines.pop(twin, None)
        write_text(self.path, "".join(lines.values()))
        self._lines = lines
        self._keys[_asked(row)] = key

    def _copy_pictures(self, example: Example) -> list[str]:
        """Beside the table, so that `shard` gets the very pictures that the person saw."""
        names = example.file.split(NAME_SEPARATOR)
        names = names if len(names) == len(example.pictures) else [""] * len(example.pictures)
        copies = []
        for data, name in zip(example.pictures, names, strict=True):
            stem = PurePosixPath(name.replace("\\", "/")).stem[:50] or "picture"
            ending = f"-{hashlib.sha256(data).hexdigest()[:12]}"
            file = f"{stem.removesuffix(ending)}{ending}.{check_image(data, name)}"
            copies.append(f"{self.path.stem}.pictures/{file}")
            if not (copy := self.path.parent / copies[-1]).exists():
                with atomic_file(copy) as written:
                    written.write(data)
        return copies


def _asked(row: Cells) -> str:
    return repr([row.get(field) for field in (*QUESTION, "instruction")])


def _line(row: Cells) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n"
