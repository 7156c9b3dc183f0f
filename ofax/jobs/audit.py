"""Checks of data for leaks and wrong labels, and of explanations for bias and faithfulness."""

import itertools
import random
from pathlib import Path
from typing import Any, Literal

from ofax.audits.exclusions import write_exclusions
from ofax.common.console import log
from ofax.common.files import write_json, write_text
from ofax.errors import OfaxError
from ofax.jobs import as_flags, job
from ofax.jobs.settings import BiasAudit, DataAudit, FaithfulnessAudit, LabelAudit
from ofax.jobs.splits import Selection


@job
def audit(
    kind: Literal["data", "labels", "bias", "faithfulness"], **keywords: Any
) -> dict[str, Any]:
    """Runs one audit, with the settings that `ofax audit KIND --help` lists."""
    flags = as_flags(keywords)
    match kind:
        case "data":
            return _audit_data(DataAudit.parse(flags))
        case "labels":
            from ofax.jobs.label_audit import audit_labels

            return dict(audit_labels(LabelAudit.parse(flags)))
        case "bias":
            return _audit_bias(BiasAudit.parse(flags))
        case "faithfulness":
            return _audit_faithfulness(FaithfulnessAudit.parse(flags))
    raise OfaxError(f"There is no audit {kind!r}. Choose from data, labels, bias, faithfulness.")


def _write_ids(path: Path | None, rows: list[tuple[str, str]]) -> None:
    if path:
        write_exclusions(path, rows)
        log.info(f"Listed {len(rows):,} rows. Train without them: --exclude {path}")


def _audit_data(settings: DataAudit) -> dict[str, Any]:
    from datasets_wds.stream import stream
    from ofax.audits.data import audit_data, rows_to_exclude

    splits = Selection(settings.data, settings.task).open()
    result = audit_data({place: stream(dataset) for place, dataset in splits.items()})
    _write_ids(settings.write_ids, rows_to_exclude(result))
    return result


def _audit_bias(settings: BiasAudit) -> dict[str, Any]:
    from datasets_wds.stream import stream
    from ofax.audits.bias import audit_bias

    selection = Selection(settings.data, settings.task, settings.split)
    rows = selection.results(settings.predictions).rows if settings.predictions else []
    split = rows[0].split if rows else settings.split or "train"
    if settings.write_ids and split != "train":
        raise OfaxError(
            "--write-ids lists training rows, and these are held out. Audit the train split, or "
            "predictions made on it."
        )
    if settings.predictions:
        result = audit_bias(selection.examples_of(rows), {(r.task, r.id): r.said for r in rows})
    else:
        datasets = selection.open(["train"]).values()
        result = audit_bias(itertools.chain.from_iterable(map(stream, datasets)), None)
    found = flagged(result, of_model=bool(rows))
    _write_ids(settings.write_ids, sorted({(entry["task"], entry["id"]) for entry in found}))
    return result


def flagged(result: dict[str, Any], of_model: bool) -> list[dict[str, Any]]:
    """The explanations that a bias audit was about."""
    source = "model" if of_model else "references"
    return [entry for entry in result["examples"] if entry["source"] == source]


def _audit_faithfulness(settings: FaithfulnessAudit) -> dict[str, Any]:
    from ofax.audits.faithfulness import audit_task
    from ofax.audits.faithfulness_page import faithfulness_page
    from ofax.jobs.reporting import describe_source
    from ofax.predict import Predictor

    splits = Selection(settings.data, settings.task, settings.split).open()
    datasets = {name: dataset for (name, _), dataset in splits.items()}
    has_boxes = any(dataset.manifest.has_evidence for dataset in datasets.values())
    predictor = Predictor.load(settings, with_digest=True, for_evidence=has_boxes)
    seed = abs(settings.drawing_seed)
    if not predictor.local:
        log.warning("A model behind an address cannot score a text, so no regions are covered.")
    samples, tasks, evidence = {}, {}, {}
    for name, dataset in datasets.items():
        drawn = random.Random(seed).sample(
            range(len(dataset)), min(settings.examples, len(dataset))
        )
        sample = [example for example in map(dataset.__getitem__, drawn) if example.image]
        if not sample:
            raise OfaxError(f"This audit changes pictures, and these rows of {name} have none.")
        if len(sample) < len(drawn):
            log.warning(f"{len(drawn) - len(sample):,} rows of {name} have no picture: left out.")
        samples[name] = sample
    with predictor.answerer.remembering(settings.out / ".replies"):
        for name, sample in samples.items():
            unused = max(len(datasets[name]) - settings.examples, 0)
            tasks[name], evidence[name] = audit_task(
                predictor, sample, settings.occluded, seed, unused
            )
    result = {
        "format_version": 1,
        "about": describe_source(settings.model, predictor.answerer.digest, datasets),
        "split": settings.split,
        "seed": seed,
        "data": {name: dataset.split.fingerprint for name, dataset in datasets.items()},
        "tasks": tasks,
    }
    write_json(settings.out / "faithfulness.json", result)
    write_text(settings.out / "faithfulness.html", faithfulness_page(result, evidence))
    return result
