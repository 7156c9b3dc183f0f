"""How a source was read. No list of forms is complete, so a misreading must be plain to see."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ofax.readers.fields import RowReader, describe_columns
from ofax.records import Evidence, Example
from ofax.replies import boxes_in_words, in_words
from ofax.tasks import get_task
from sharding.evidence import WITH_BOXES, WITH_NOTHING
from sharding.growth import Growth
from sharding.settling import Settled
from sharding.spool import Spool


class ShownRow(NamedTuple):
    """As any backbone gets it. A chat model's prompt also has an instruction."""

    picture: str
    prompt: str
    target: str | None

    @classmethod
    def of(cls, example: Example) -> "ShownRow":
        task = get_task(example.task)
        target = task.target(example)
        parts = (example.context, task.frame(task.text(example)).strip(), example.instruction)
        prompt = " ".join(filter(None, parts))
        reply = in_words(target.answer, target.explanation) if target else None
        return cls(example.file, prompt, reply)


def shown_rows(spool: Spool) -> list[Example]:
    """The first row, and the next beyond ASCII, which shows how the file was decoded."""
    first, *later = itertools.islice(spool.each("rows"), 2)
    beyond_ascii = spool.each("rows", "length(CAST(body AS BLOB)) > length(body)")
    second = next(itertools.chain((r for r in beyond_ascii if r != first), later), None)
    return [row.example for row in (first, second) if row]


@dataclass(frozen=True)
class Reading:
    columns: dict[str, list[str]]
    """Each field's columns. Empty for a dataset in its published layout."""
    unseen: list[str]
    """The columns that are kept, but that the model will never see."""
    rows: list[ShownRow]
    evidence: list[Evidence | None]
    """Of each of those rows."""
    rows_read: int
    without_answer: int
    without_explanation: int
    conflicts: int
    """Rows that ask the same as another, have another answer, and were all kept."""
    first_conflict: list[str]
    """Where two such rows stand."""
    kept_splits: int
    """Pictures that stayed in the split that earlier shards had them in."""
    shared_pictures: dict[str, int]
    """How many pictures of val and of test are also in train."""
    growth: Growth | None
    """With --add."""
    respelt: dict[str, str]
    """Variants of an answer, each with the spelling that it took."""
    gone: int
    """Earlier train rows that the table no longer has."""
    with_boxes: int
    with_nothing: int
    """Rows whose evidence is that there is nothing to point at."""
    boxes_unknown: int
    sheet: Path | None
    """The page that shows some rows' boxes."""

    @classmethod
    def of(
        cls,
        spool: Spool,
        reader: RowReader,
        rows_read: int,
        shown: list[Example],
        settled: Settled,
        sheet: Path | None,
    ) -> "Reading":
        return cls(
            columns=reader.used,
            unseen=reader.unused,
            rows=list(map(ShownRow.of, shown)),
            evidence=[example.evidence for example in shown],
            rows_read=rows_read,
            without_answer=spool.count("rows", "json_extract(body, '$.answers') IS NULL"),
            without_explanation=spool.count("rows", "json_extract(body, '$.explanations') IS NULL"),
            conflicts=settled.conflicts,
            first_conflict=settled.first_conflict,
            kept_splits=settled.kept_splits,
            shared_pictures=settled.shared_pictures,
            growth=settled.growth,
            respelt=settled.respelt,
            gone=settled.gone,
            with_boxes=spool.count("rows", WITH_BOXES),
            with_nothing=spool.count("rows", WITH_NOTHING),
            boxes_unknown=spool.count("rows", "json_extract(body, '$.evidence') IS NULL"),
            sheet=sheet,
        )

    def __str__(self) -> str:
        lines = [describe_columns(self.columns, self.unseen)] if self.columns else []
        for row, evidence in zip(self.rows, self.evidence, strict=True):
            lines.append(f"A row{f' about {row.picture}' if row.picture else ''}:")
            lines.append(f"  prompt: {_one_line(row.prompt)}")
            lines.append(f"  target: {_one_line(row.target or '(it has no answer)')}")
            if evidence is not None:
                lines.append(f"  boxes:  {_one_line(boxes_in_words(evidence))}")
        if self.with_boxes:
            lines.append(
                f"Rows with boxes: {self.with_boxes:,}. With nothing to point at: "
                f"{self.with_nothing:,}. With unknown boxes: {self.boxes_unknown:,}."
            )
        if self.sheet:
            lines.append(f"See that the boxes lie where they should: {self.sheet}")
        if self.without_answer:
            lines.append(f"Rows without an answer: {self.without_answer:,}")
        if self.without_explanation:
            lines.append(f"Rows without an explanation: {self.without_explanation:,}")
        if self.without_explanation and self.unseen and "explanation" not in self.columns:
            lines.append("  If another column has them, give --column explanation=NAME.")
        if self.respelt:
            pairs = ", ".join(f"{old} as {new}" for old, new in self.respelt.items())
            lines.append(f"Answers that are spelt like their variants: {_one_line(pairs)}")
        if self.gone:
            lines.append(f"Earlier train rows that are gone: {self.gone:,}")
        if self.conflicts:
            pair = " and ".join(self.first_conflict)
            lines.append(
                f"Rows that conflict, and are all kept: {self.conflicts:,}, such as {pair}"
            )
        if self.kept_splits:
            lines.append(f"{self.kept_splits:,} pictures kept the splits that they had.")
        for split, count in self.shared_pictures.items():
            lines.append(
                f"{count:,} of the {split} pictures are also in train. Scores will say so."
            )
        return "\n".join(lines)


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 300 else f"{line[:200]} ... {line[-95:]}"
