"""A model over a split, to predictions, scores and a report."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, cast

from ofax.common.signatures import shows_keywords
from ofax.errors import check_counts
from ofax.evaluation.protocols import Metrics, Scoring
from ofax.jobs import Location, as_flags, job
from ofax.keywords import AskingKeywords
from ofax.models.options import Asking, Caching, Decoding, Opening
from ofax.results import Scores
from ofax.tasks import task_names
from trainer.distributed.launch import launch


@dataclass(frozen=True)
class _Evaluation:
    asking: Asking
    scoring: Scoring
    data: str
    tasks: tuple[str, ...]
    split: str
    out: Path
    limit: int | None
    batch_size: int | None


@job
@shows_keywords(Opening, Decoding, Caching)
def evaluate(
    *,
    model: Location,
    data: Location,
    task: str,
    split: str,
    out: Location,
    limit: int | None = None,
    ranks: int = 1,
    batch_size: int | None = None,
    precision: str = "auto",
    protocol: str | None = None,
    metrics: Metrics | None = None,
    bertscore_model: str | None = None,
    judge: Location | None = None,
    by: str | Sequence[str] | None = None,
    target_accuracy: float | None = None,
    **settings: Unpack[AskingKeywords],
) -> Scores:
    """Writes predictions.jsonl, scores.json and report.html in `out`, and returns the scores.

    The same call resumes.
    """
    check_counts(limit=limit, batch_size=batch_size)
    evaluation = _Evaluation(
        Asking.parse(as_flags({"model": model, "precision": precision, **settings})),
        Scoring.of(protocol, metrics, bertscore_model, judge).deciding(
            by, target_accuracy, settings.get("min_confidence")
        ),
        os.fspath(data),
        task_names(task),
        split,
        Path(out),
        limit,
        batch_size,
    )
    return cast(Scores, launch(ranks, _on_each_rank, evaluation))


def _on_each_rank(asked: _Evaluation) -> dict[str, Any]:
    from datasets_wds.dataset import ShardDataset
    from ofax.common.hardware import tune_allocator
    from ofax.jobs.generating import generate, score_folders
    from ofax.predict import Predictor
    from sharding.manifest import read_manifest
    from sharding.storage import Storage
    from trainer.distributed.ranks import join

    ranks = join()
    storage = Storage(asked.data)
    datasets = {}
    for task in asked.tasks:
        datasets[task] = ShardDataset(storage, read_manifest(storage, task), asked.split)
        if asked.limit:
            datasets[task].keep_first(asked.limit)
    predictor = Predictor.load(asked.asking, with_digest=True)
    tune_allocator(ranks.device, return_freed=False)
    generate(predictor, datasets, asked.out, ranks, asked.batch_size)
    if not ranks.first:
        return {}
    return score_folders({asked.out: datasets}, asked.scoring, asked.asking.options.model)
