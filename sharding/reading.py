"""How a source was read. No list of forms is complete, so a misreading must be plain to see."""

from dataclasses import dataclass
from typing import NamedTuple

from ofax.readers.fields import describe_columns
from ofax.records import Example
from ofax.tasks import get_task

SHOWN_ROWS = 2


class ShownRow(NamedTuple):
    """As any backbone gets it. A chat model's prompt also has an instruction."""

    picture: str
    prompt: str
    target: str | None

    @classmethod
    def of(cls, example: Example) -> "ShownRow":
        task = get_task(example.task)
        target = task.target(example)
        prompt = f"{example.context} {task.frame(task.text(example)).strip()}".strip()
        return cls(example.file, prompt, target.answer + target.reason if target else None)


@dataclass(frozen=True)
class Reading:
    columns: dict[str, list[str]]
    """Each field's columns. Empty for a dataset in its published layout."""
    unseen: list[str]
    """The columns that are kept, but that the model will never see."""
    rows: list[ShownRow]
    without_answer: int
    conflicts: int
    """Rows with the picture and question of another row, but another answer."""
    first_conflict: list[str]
    """Where two such rows stand."""
    kept_splits: int
    """Pictures that stayed in the split that earlier shards had them in."""

    def __str__(self) -> str:
        lines = [describe_columns(self.columns, self.unseen)] if self.columns else []
        for row in self.rows:
            lines.append(f"A row{f' about {row.picture}' if row.picture else ''}:")
            lines.append(f"  prompt: {_one_line(row.prompt)}")
            lines.append(f"  target: {_one_line(row.target or '(it has no answer)')}")
        lines.append(f"Rows without an answer: {self.without_answer:,}")
        lines.append(f"Rows that conflict: {self.conflicts:,}")
        if self.conflicts:
            lines.append(
                "  They have another row's picture and question, but another answer, as do "
                f"{' and '.join(self.first_conflict)}. All are kept: delete any that is outdated."
            )
        if self.kept_splits:
            lines.append(
                f"{self.kept_splits:,} pictures kept the splits that they had in the earlier "
                "shards. To draw new splits, delete those first."
            )
        return "\n".join(lines)


def _one_line(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= 300 else f"{line[:200]} ... {line[-95:]}"
