"""Building a human study from predictions, opening it to raters, and scoring its ratings."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ofax.common.csv_files import MissingColumns
from ofax.common.files import exclusive, is_run
from ofax.errors import OfaxError
from ofax.evaluation.predictions import PREDICTIONS, unique
from ofax.evaluation.reading.joining import Join
from ofax.evaluation.rows import Row
from ofax.evaluation.settings import Scoring
from ofax.jobs.splits import Selection
from ofax.records import Example, Prediction
from ofax.study.database import Study, read_study
from ofax.study.export import read_ratings
from ofax.study.mturk import read_export
from ofax.study.protocol import DATASET, SIDES, UNNAMED, Ratings
from ofax.study.raters import replacing_exclusions


def build_study(
    predictions: Sequence[Path],
    data: str,
    out: Path,
    against: Sequence[Path] | None = None,
    names: Sequence[str] | None = None,
    split: str | None = None,
    **options: Any,
) -> int:
    """Returns the number of items."""
    from ofax.study.build import build

    selection = Selection(data, split=split)

    def rows_in(paths: Sequence[Path]) -> list[Row]:
        return unique(row for path in paths for row in selection.results(path).rows)

    rows, others = rows_in(predictions), rows_in(against) if against else None
    found = [_name(predictions[0]), _name(against[0]) if against else DATASET]
    if against and found[0] == found[1]:
        found = [str(predictions[0]), str(against[0])]
    chosen = [*(names or ()), *found[len(names or ()) :]]
    if len(chosen) != 2 or chosen[0] == chosen[1]:
        raise OfaxError("Give --names one for the model, and another for the one it is --against.")
    examples = selection.examples_of(rows)
    return len(
        build(out, rows, others, examples, names=dict(zip(SIDES, chosen, strict=True)), **options)
    )


def _name(path: Path) -> str:
    """Of the run that some predictions lie in, or else of their own folder or file."""
    path = path.resolve().parent if path.name == PREDICTIONS else path.resolve()
    return next(filter(is_run, (path, *path.parents[:2])), path).name


@contextmanager
def open_study(
    study: Path,
    per_rater: int | None = None,
    completion_code: str | None = None,
    return_url: str | None = None,
    exclude_raters: Path | None = None,
) -> Iterator[tuple[Study, set[str]]]:
    """The study, with these settings stored, and the raters whose work is not to count. No other
    server can open it while the block lasts, since that one would not know of them.
    """
    if return_url and not return_url.startswith(("https://", "http://")):
        raise OfaxError("--return-url must be a whole address, starting with https://")
    opened = Study(study)
    busy = f"Another server is hosting {study}, so nothing is changed. Stop that one first."
    with exclusive(opened.path.with_name(f".{opened.path.name}.lock"), busy):
        opened.remember(
            per_rater=per_rater,
            completion_code=completion_code,
            return_url=return_url,
            excluded=sorted(replacing_exclusions(exclude_raters, opened.gathered()))
            if exclude_raters
            else None,
        )
        yield opened, set(opened.settings.get("excluded", ()))


def score_ratings(
    path: Path, scoring: Scoring, exclude: Path | None = None, data: str | None = None
) -> dict[str, Any]:
    from ofax.study.score import score_study

    ratings = _read(path)
    excluded = replacing_exclusions(exclude, ratings) if exclude else ratings.excluded
    if scoring.judge and not data:
        raise OfaxError("The judge needs the pictures. Give --data: the shards that were rated.")
    return score_study(ratings, scoring, excluded, rated_examples(ratings, data) if data else ())


def rated_examples(ratings: Ratings, data: str) -> list[Example]:
    """Those that the data holds, in whichever split."""
    rated = {(rating.task, rating.example) for rating in ratings.rows}
    rows = [Row(Example(key, task, ""), Prediction(key)) for task, key in sorted(rated)]
    selection = Selection(data)
    found = Join(rows, selection.scan, None).rows
    return list(selection.examples_of([row for row in found if (row.task, row.id) in rated]))


def _read(path: Path) -> Ratings:
    """A study's folder or database, its ratings.csv, or a Mechanical Turk export."""
    if not path.is_file():
        return read_study(path)
    with path.open("rb") as file:
        if file.read(15) == b"SQLite format 3":
            return read_study(path)
    try:
        return read_ratings(path)
    except MissingColumns as as_ours:
        try:
            return Ratings(path.stem, UNNAMED, list(read_export(path)))
        except MissingColumns as as_theirs:
            raise OfaxError(
                f"As a study's ratings.csv: {as_ours}\nAs a Mechanical Turk export: {as_theirs}"
            ) from None


def log_study(run: Path, result: dict[str, Any]) -> None:
    """Under the names of the study and its sides."""
    from trainer.run.folder import RunFolder
    from trainer.run.registration import log_figures

    tasks = {
        task: {k: v for k, v in found.items() if k != "intervals"}
        for task, found in result["tasks"].items()
    }
    parts = [result["study"], result["names"]["model"], result["names"]["reference"]]
    label = "{} - {} against {}".format(*(re.sub(r"[^\w -]", "_", part)[:45] for part in parts))
    log_figures(RunFolder(run), {"study": {label: tasks}})
