"""Checks of data for leaks and skew, and of explanations for bias and for faithfulness."""

import itertools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ofax.audits.exclusions import write_exclusions
from ofax.common.console import log
from ofax.common.files import write_json, write_text
from ofax.errors import OfaxError, check_counts
from ofax.jobs import as_flags, job
from ofax.jobs.splits import Selection
from ofax.models.options import Asking


@job
def audit(kind: Literal["data", "bias", "faithfulness"], **settings: Any) -> dict[str, Any]:
    """Runs one audit, and returns what `ofax audit KIND --json` prints.

    All take `data` and `task`. The other keywords are the flags of that kind:

        data: write_ids
        bias: predictions, split, write_ids
        faithfulness: model, out, split, examples, occluded, seed, and those of `ofax.load`
    """
    audits: dict[str, Callable[..., dict[str, Any]]] = {
        "data": audit_data,
        "bias": audit_bias,
        "faithfulness": audit_faithfulness,
    }
    if kind not in audits:
        raise OfaxError(f"There is no audit {kind!r}. Choose from {', '.join(audits)}.")
    given = as_flags(settings)
    for name in given.keys() & {"out", "write_ids"}:
        given[name] = Path(given[name])
    return audits[kind](**given)


def _write_ids(path: Path | None, rows: list[tuple[str, str]]) -> None:
    if path:
        write_exclusions(path, rows)
        log.info(f"Listed {len(rows):,} rows. Train without them: --exclude {path}")


@job
def audit_data(data: str, task: str | None = None, write_ids: Path | None = None) -> dict[str, Any]:
    from datasets_wds.stream import stream
    from ofax.audits import data as checks

    splits = Selection(data, task).open()
    result = checks.audit_data({place: stream(dataset) for place, dataset in splits.items()})
    _write_ids(write_ids, checks.rows_to_exclude(result))
    return result


@job
def audit_bias(
    data: str,
    task: str | None = None,
    split: str | None = None,
    predictions: Path | None = None,
    write_ids: Path | None = None,
) -> dict[str, Any]:
    from datasets_wds.stream import stream
    from ofax.audits import bias

    selection = Selection(data, task, split)
    if predictions is not None:
        rows = selection.results(predictions).rows
        said = {(row.task, row.id): row for row in rows}
        datasets = selection.holding({row.id: row.image for row in rows})
    else:
        said, datasets = None, selection.open(["train"])
    if write_ids and any(name != "train" for _, name in datasets):
        raise OfaxError(
            "--write-ids lists training rows, and these are held out. Audit the train split, or "
            "predictions made on it."
        )
    result = bias.audit_bias(itertools.chain.from_iterable(map(stream, datasets.values())), said)
    if not result["tasks"]:
        raise OfaxError(f"None of the predictions' rows is in {data}. Check --data and --split.")
    _write_ids(write_ids, sorted({(e["task"], e["id"]) for e in flagged(result, bool(said))}))
    return result


def flagged(result: dict[str, Any], of_model: bool) -> list[dict[str, Any]]:
    """The explanations that a bias audit was about."""
    source = "model" if of_model else "references"
    return [entry for entry in result["examples"] if entry["source"] == source]


def audit_faithfulness(
    data: str,
    out: Path,
    split: str = "val",
    examples: int = 300,
    occluded: int = 40,
    seed: int = 0,
    task: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    from ofax.audits.faithfulness import audit_task
    from ofax.audits.faithfulness_page import faithfulness_page
    from ofax.jobs.generating import describe_source
    from ofax.predict import Predictor

    check_counts(examples=examples, occluded=occluded)
    datasets = {name: each for (name, _), each in Selection(data, task, split).open().items()}
    asking = Asking.parse(as_flags(settings))
    predictor = Predictor.load(asking, with_digest=True)
    seed = abs(seed)
    if not predictor.traits.is_local:
        log.warning("A model behind an address cannot score a text, so no regions are covered.")
        occluded = 0
    samples, tasks, evidence = {}, {}, {}
    for name, dataset in datasets.items():
        drawn = random.Random(seed).sample(range(len(dataset)), min(examples, len(dataset)))
        sample = [example for example in map(dataset.__getitem__, drawn) if example.image]
        if not sample:
            raise OfaxError(f"This audit changes pictures, and these rows of {name} have none.")
        if len(sample) < len(drawn):
            log.warning(f"{len(drawn) - len(sample):,} rows of {name} have no picture: left out.")
        samples[name] = sample
    with predictor.remembering(out / ".replies"):
        for name, sample in samples.items():
            tasks[name], evidence[name] = audit_task(predictor, sample, occluded, seed)
    result = {
        "format_version": 1,
        "about": describe_source(asking.options.model, predictor.digest, datasets),
        "split": split,
        "seed": seed,
        "data": {name: dataset.split.fingerprint for name, dataset in datasets.items()},
        "tasks": tasks,
    }
    write_json(out / "faithfulness.json", result)
    write_text(out / "faithfulness.html", faithfulness_page(result, evidence))
    return result
