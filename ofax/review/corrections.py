"""The table of corrections. It is all that a review stores, and is whole after every decision."""

import hashlib
import json
from pathlib import Path, PurePosixPath

from ofax.common.files import atomic_file, write_text
from ofax.common.images import check_image
from ofax.common.text import read_json_lines
from ofax.errors import OfaxError
from ofax.readers.fields.pictures import NAME_SEPARATOR
from ofax.readers.reviewed import HOW_ANSWERED, REVIEW_OF
from ofax.records import Example
from ofax.review.decisions import Cells


class Corrections:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[str, str] = {}
        for number, row in read_json_lines(path) if path.exists() else ():
            if not (isinstance(row, dict) and {REVIEW_OF, HOW_ANSWERED, "answer"} <= row.keys()):
                raise OfaxError(
                    f"{path}, line {number}: no review wrote this. Choose another --out."
                )
            self._lines[row[REVIEW_OF]] = _line(row)

    def __contains__(self, key: str) -> bool:
        return key in self._lines

    def get(self, key: str) -> Cells | None:
        return json.loads(self._lines[key]) if key in self._lines else None

    def revision(self, key: str) -> str:
        """Changes whenever the row does."""
        return hashlib.sha256(self._lines.get(key, "").encode()).hexdigest()[:16]

    def put(self, key: str, example: Example, cells: Cells) -> None:
        copies = self._copy_pictures(example)
        row = {"image": copies[0] if len(copies) == 1 else copies, **cells, REVIEW_OF: key}
        lines = self._lines | {key: _line(row)}
        write_text(self.path, "".join(lines.values()))
        self._lines = lines

    def _copy_pictures(self, example: Example) -> list[str]:
        """Beside the table, so that `shard` gets the very pictures that the person saw."""
        names = example.file.split(NAME_SEPARATOR)
        names = names if len(names) == len(example.pictures) else [""] * len(example.pictures)
        copies = []
        for data, name in zip(example.pictures, names, strict=True):
            stem = PurePosixPath(name.replace("\\", "/")).stem[:50] or "picture"
            file = f"{stem}-{hashlib.sha256(data).hexdigest()[:12]}.{check_image(data, name)}"
            copies.append(f"{self.path.stem}.pictures/{file}")
            if not (copy := self.path.parent / copies[-1]).exists():
                with atomic_file(copy) as written:
                    written.write(data)
        return copies


def _line(row: Cells) -> str:
    return json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n"
