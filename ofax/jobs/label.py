"""A model's explanations for the training rows that have none."""

import functools
from pathlib import Path
from typing import Any, Unpack, cast

from ofax.common.privacy import without_secrets
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError
from ofax.jobs import Location, as_flags, job
from ofax.jobs.settings import Labelling
from ofax.keywords import LabellingKeywords
from ofax.results import Labels
from ofax.tasks import task_names
from trainer.distributed.launch import launch

_MIN_CONFIDENCE = 0.5


@job
@shows_keywords(Labelling)
def label(*, model: Location, **keywords: Unpack[LabellingKeywords]) -> Labels:
    """Writes new shards in `out`, and returns how many labels each filter dropped.

    The same call resumes.
    """
    settings = Labelling.parse(as_flags({"model": model, **keywords}))
    if "://" in str(keywords["out"]) or settings.out.resolve() == Path(settings.data).resolve():
        raise OfaxError("Labelling writes new shards. Give --out another, local folder.")
    return cast(Labels, launch(settings.ranks, _on_each_rank, settings))


def _on_each_rank(settings: Labelling) -> Labels | None:
    from datasets_wds.dataset import ShardDataset
    from ofax.jobs.generating import generate, settings_of
    from ofax.jobs.labelling import (
        Filters,
        check_rows,
        explain,
        has_rows_to_label,
        note_finished,
        saved_in,
        set_aside_if_repeated,
        write_labelled,
    )
    from ofax.predict import Predictor
    from ofax.predict.judge import Judge
    from sharding.manifest import read_manifests
    from sharding.rewrite import refuse_to_lose_rows
    from sharding.storage import Storage
    from sharding.verify import verify
    from trainer.distributed.ranks import join

    ranks = join()
    storage = Storage(settings.data)
    manifests = read_manifests(storage, task_names(settings.task))
    datasets = {task: ShardDataset(storage, each, "train") for task, each in manifests.items()}

    def check() -> None:
        verify(storage, manifests, contents=False)
        for manifest in manifests.values():
            refuse_to_lose_rows(storage, manifest, settings.out)
        if not any(map(has_rows_to_label, datasets.values())):
            raise OfaxError(f"Every training row in {settings.data} has an explanation already.")

    ranks.on_first(check)
    has_boxes = any(manifest.has_evidence for manifest in manifests.values())
    model = Predictor.load(settings.without_review(), with_digest=True, for_evidence=has_boxes)
    ranks.on_first(lambda: check_rows(model, datasets.values()))
    least = _MIN_CONFIDENCE if settings.min_confidence is None else settings.min_confidence
    chosen: dict[str, Any] = {"min_confidence": least}
    if settings.judge:
        chosen |= {"judge": without_secrets(settings.judge), "min_judged": settings.min_judged}
    for task, dataset in datasets.items():
        saved = saved_in(settings.out, task)
        if not model.answerer.is_identified:
            asked = settings_of(model, {task: dataset})
            ranks.on_first(functools.partial(set_aside_if_repeated, saved, asked, chosen))
        generate(model, {task: dataset}, saved, ranks, functools.partial(explain, model))
    if not ranks.first:
        return None
    labeller = f"{without_secrets(settings.model)} (sha256 {model.answerer.digest!s:.16})"
    filters = Filters(least, Judge(settings.judge) if settings.judge else None, settings.min_judged)
    tasks = {
        task: write_labelled(dataset, manifests[task], labeller, filters, settings.out)
        for task, dataset in datasets.items()
    }
    for task in datasets:
        note_finished(saved_in(settings.out, task), chosen)
    return cast(Labels, {"labeller": labeller, **chosen, "tasks": tasks})
