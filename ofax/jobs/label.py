"""A model's explanations for the training rows that have none."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack, cast

from ofax.common.privacy import without_secrets
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError, check_counts
from ofax.jobs import Location, as_flags, job
from ofax.keywords import AskingKeywords
from ofax.models.options import Asking, Caching, Decoding, Opening
from ofax.results import Labels
from ofax.tasks import task_names
from trainer.distributed.launch import launch

_MIN_CONFIDENCE = 0.5
_MIN_JUDGED = 50


@dataclass(frozen=True)
class _Labelling:
    asking: Asking
    data: str
    tasks: tuple[str, ...]
    out: Path
    min_confidence: float
    batch_size: int | None
    judge: str | None
    min_judged: float


@job
@shows_keywords(Opening, Decoding, Caching)
def label(
    *,
    model: Location,
    data: Location,
    task: str,
    out: Location,
    ranks: int = 1,
    batch_size: int | None = None,
    precision: str = "auto",
    judge: Location | None = None,
    min_judged: float | None = None,
    **settings: Unpack[AskingKeywords],
) -> Labels:
    """Writes new shards in `out`, and returns how many labels each filter dropped.

    A label is kept if the model finds the known answer at least `min_confidence` likely: by
    default 0.5. A `judge` must also rate it at least `min_judged`: by default 50.
    The same call resumes.
    """
    check_counts(batch_size=batch_size)
    min_confidence = settings.pop("min_confidence", None)
    if min_confidence is None:
        min_confidence = _MIN_CONFIDENCE
    if not 0 <= min_confidence <= 1:
        raise OfaxError("--min-confidence is a probability. Give a number from 0 to 1.")
    if min_judged is not None and not (judge and 0 <= min_judged <= 100):
        raise OfaxError("--min-judged is a number from 0 to 100, and needs --judge MODEL.")
    if "://" in os.fspath(out) or Path(out).resolve() == Path(data).resolve():
        raise OfaxError("Labelling writes new shards. Give --out another, local folder.")
    asking = Asking.parse(as_flags({"model": model, "precision": precision, **settings}))
    tasks = task_names(task)
    asked = _Labelling(
        asking,
        os.fspath(data),
        tasks,
        Path(out),
        min_confidence,
        batch_size,
        os.fspath(judge) if judge else None,
        _MIN_JUDGED if min_judged is None else min_judged,
    )
    return cast(Labels, launch(ranks, _on_each_rank, asked))


def _on_each_rank(asked: _Labelling) -> dict[str, Any]:
    from datasets_wds.dataset import ShardDataset
    from ofax.evaluation.predictions import PREDICTIONS, read_predictions
    from ofax.jobs.generating import generate
    from ofax.jobs.labelling import (
        Filters,
        any_to_label,
        check_rows,
        explain,
        saved_in,
        write_labelled,
    )
    from ofax.judge import Judge
    from ofax.predict import Predictor
    from sharding.manifest import read_manifests
    from sharding.rewrite import refuse_to_lose_rows
    from sharding.storage import Storage
    from sharding.verify import verify
    from trainer.distributed.ranks import join

    ranks, storage = join(), Storage(asked.data)
    manifests = read_manifests(storage, asked.tasks)
    datasets = {task: ShardDataset(storage, each, "train") for task, each in manifests.items()}

    def check() -> None:
        verify(storage, manifests, contents=False)
        for manifest in manifests.values():
            refuse_to_lose_rows(storage, manifest, asked.out)
        if not any_to_label(datasets):
            raise OfaxError(f"Every training row in {asked.data} has an explanation already.")

    ranks.on_first(check)
    model = Predictor.load(asked.asking, with_digest=True)
    ranks.on_first(lambda: check_rows(model, datasets.values()))
    for task, dataset in datasets.items():
        generate(
            model, {task: dataset}, saved_in(asked.out, task), ranks, asked.batch_size, explain
        )
    if not ranks.first:
        return {}
    labeller = f"{without_secrets(asked.asking.options.model)} (sha256 {model.digest!s:.16})"
    judge = Judge(asked.judge) if asked.judge else None
    filters = Filters(asked.min_confidence, judge, asked.min_judged)
    tasks = {}
    for task, dataset in datasets.items():
        said = read_predictions(saved_in(asked.out, task) / PREDICTIONS)
        tasks[task] = write_labelled(dataset, manifests[task], said, labeller, filters, asked.out)
    result = {"labeller": labeller, "min_confidence": asked.min_confidence, "tasks": tasks}
    return result | ({"judge": asked.judge, "min_judged": asked.min_judged} if judge else {})
