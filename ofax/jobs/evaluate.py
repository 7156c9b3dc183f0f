"""A model over a split, to predictions, scores and a report."""

from typing import Unpack, cast

from ofax.common.signatures import shows_keywords
from ofax.jobs import Location, as_flags, job
from ofax.jobs.settings import Evaluating
from ofax.keywords import EvaluatingKeywords
from ofax.results import Scores
from ofax.tasks import task_names
from trainer.distributed.launch import launch


@job
@shows_keywords(Evaluating)
def evaluate(*, model: Location, **keywords: Unpack[EvaluatingKeywords]) -> Scores:
    """Writes predictions.jsonl, scores.json and report.html in `out`, and returns the scores.

    The same call resumes. Under a launcher, only the first rank gets the scores.
    """
    settings = Evaluating.parse(as_flags({"model": model, **keywords}))
    return cast(Scores, launch(settings.ranks, _on_each_rank, settings))


def _on_each_rank(settings: Evaluating) -> Scores | None:
    from datasets_wds.dataset import ShardDataset
    from ofax.common.hardware import tune_allocator
    from ofax.jobs.generating import generate, score_folders
    from ofax.predict import Predictor
    from sharding.manifest import read_manifest
    from sharding.storage import Storage
    from trainer.distributed.ranks import join

    ranks = join()
    storage = Storage(settings.data)
    datasets = {}
    for task in task_names(settings.task):
        datasets[task] = ShardDataset(storage, read_manifest(storage, task), settings.split)
        if settings.limit:
            datasets[task].keep_first(settings.limit)
    has_boxes = any(dataset.manifest.has_evidence for dataset in datasets.values())
    predictor = Predictor.load(settings.without_review(), with_digest=True, for_evidence=has_boxes)
    tune_allocator(ranks.device, return_freed=False)
    generate(predictor, datasets, settings.out, ranks)
    if not ranks.first:
        return None
    return score_folders({settings.out: datasets}, settings.model, settings, settings)
