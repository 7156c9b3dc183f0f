"""Building a human study from predictions, and scoring its ratings."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ofax.jobs.splits import Selection


def build_study(
    predictions: Path,
    data: str,
    out: Path,
    against: Path | None = None,
    split: str | None = None,
    **options: Any,
) -> int:
    """Returns the number of items."""
    from ofax.study.build import build

    selection = Selection(data, split=split)
    rows = selection.results(predictions).rows
    others = selection.results(against).rows if against else None
    examples = selection.examples({row.id: row.image for row in rows})
    return len(build(out, rows, others, examples, **options))


def score_ratings(ratings: Path, metrics: Collection[str]) -> dict[str, Any]:
    from ofax.study.database import Study
    from ofax.study.mturk import read_export
    from ofax.study.score import score_study

    if ratings.is_file() and not _starts_with(ratings, b"SQLite format 3"):
        return score_study(list(read_export(ratings)), metrics)
    study = Study(ratings)
    return score_study(study.ratings(), metrics) | {"against": study.settings["against"]}


def _starts_with(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(mark)) == mark


def log_study(run: Path, result: dict[str, Any]) -> None:
    from trainer.registration import log_figures
    from trainer.run_folder import RunFolder

    tasks = {
        task: {k: v for k, v in found.items() if k != "intervals"}
        for task, found in result["tasks"].items()
    }
    log_figures(RunFolder(run), {"study": tasks})
