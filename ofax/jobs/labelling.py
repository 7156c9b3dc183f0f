"""A model explains the known answer of each training row that has no explanation."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import stream, without_images
from ofax.audits.data import is_stock, plain_words
from ofax.common.console import log
from ofax.common.csv_files import format_table
from ofax.common.files import write_text
from ofax.evaluation.judged import judged
from ofax.evaluation.predictions import Row
from ofax.evaluation.row_scores import RowScores
from ofax.judge import Judge
from ofax.predict import Predictor
from ofax.records import Example, Prediction, Prompt
from ofax.tasks import get_task
from sharding.manifest import Manifest
from sharding.rewrite import rewrite

FILTERS = {
    "unlikely": "the labeller finds the answer unlikely",
    "empty": "the explanation is empty",
    "cut": "it was cut off by --max-new-tokens",
    "stock": "it is a stock phrase",
    "judged": "the judge rates it under --min-judged",
}
"""A row counts under the first that drops it."""


def lacks_explanation(example: Example) -> bool:
    return bool(example.answers) and not (example.explanations or example.model_explanation)


def _prompt(example: Example) -> Prompt:
    prompt = get_task(example.task).prompt(example)
    return dataclasses.replace(prompt, given_answer=example.best_answer)


def check_rows(labeller: Predictor, datasets: Iterable[ShardDataset]) -> None:
    """Refuses a row that cannot be labelled, before any is."""
    for dataset in datasets:
        lacking = filter(lacks_explanation, without_images(dataset))
        labeller.check(map(_prompt, lacking), labeller.decoding)


def explain(
    labeller: Predictor, examples: Sequence[Example], batch_size: int | None = None
) -> list[Prediction]:
    """A row that needs no label gets an empty prediction."""
    prompts = list(map(_prompt, filter(lacks_explanation, examples)))
    said = iter(labeller.complete(prompts, batch_size))
    return [next(said) if lacks_explanation(e) else Prediction(e.id, "", "", "") for e in examples]


@dataclasses.dataclass(frozen=True)
class Filters:
    min_confidence: float
    judge: Judge | None
    min_judged: float


def reasons_to_drop(rows: Sequence[Row], min_confidence: float) -> dict[str, str]:
    """For the id of each row that fails a filter, the first that it fails."""
    uses: dict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        uses[plain_words(row.explanation)][row.answer] += 1
    found = {}
    for row in rows:
        disagrees = bool(row.gold_answers) and row.answer not in row.gold_answers
        is_unsure = row.confidence is not None and not row.confidence >= min_confidence
        fails = {
            "unlikely": disagrees or is_unsure,
            "empty": not plain_words(row.explanation),
            "cut": row.cut,
            "stock": is_stock(uses[plain_words(row.explanation)], len(rows)),
        }
        if reason := next(filter(fails.get, FILTERS), None):
            found[row.id] = reason
    return found


def saved_in(out: Path, task: str) -> Path:
    """The folder of all that the labeller said, from which a later call filters anew."""
    return out / f".labels-{task}"


def write_labelled(
    dataset: ShardDataset,
    manifest: Manifest,
    said: Sequence[Row],
    labeller: str,
    filters: Filters,
    out: Path,
) -> dict[str, Any]:
    """Writes the task's new shards, and a list of what was dropped. Returns the counts."""
    rows = {row.id: row for row in said if row.answer or row.confidence is not None}
    if any(row.confidence is None for row in rows.values()):
        log.warning(f"{dataset.task}: the labeller gives no confidence, so that filter is skipped.")
    dropped = reasons_to_drop(list(rows.values()), filters.min_confidence)
    if filters.judge and (left := [row for row in rows.values() if row.id not in dropped]):
        kept = RowScores(saved_in(out, dataset.task))
        ratings = judged(filters.judge, left, lambda _: stream(dataset), kept).counts
        for row, (rating, has_picture) in zip(left, ratings, strict=True):
            if has_picture and rating < filters.min_judged:
                dropped[row.id] = "judged"

    def labelled() -> Iterator[Example]:
        for example in stream(dataset):
            if example.id in rows and example.id not in dropped:
                text = rows[example.id].explanation
                example = dataclasses.replace(example, model_explanation=text, labelled_by=labeller)
            yield example

    rewrite(dataset.storage, manifest, labelled(), out)
    listed = [
        (dataset.task, key, reason, rows[key].answer, rows[key].confidence, rows[key].explanation)
        for key, reason in dropped.items()
    ]
    header = ["task", "id", "dropped_as", "answer", "confidence", "explanation"]
    write_text(out / f"{dataset.task}-dropped-labels.csv", format_table(header, listed))
    counts = Counter(dropped.values())
    return {
        "rows": len(dataset),
        "without_explanation": len(rows),
        "labelled": len(rows) - len(dropped),
        "dropped": {name: counts[name] for name in FILTERS if filters.judge or name != "judged"},
    }


def any_to_label(datasets: Mapping[str, ShardDataset]) -> bool:
    return any(any(map(lacks_explanation, without_images(d))) for d in datasets.values())
