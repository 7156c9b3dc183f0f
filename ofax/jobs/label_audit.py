"""Has each fold's labels judged by a model that was trained without them. A fold's run resumes as
any run does, and its judgements are kept as they come.
"""

import hashlib
import itertools
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets_wds.dataset import ShardDataset
from ofax.audits.doubts import FORMAT_VERSION, LIST, Doubt, DoubtfulLabels, is_disputed, read_list
from ofax.audits.exclusions import write_exclusions
from ofax.audits.labels import conclusion, doubts_about, rank, weighed, with_reasons
from ofax.common.console import log, progress
from ofax.common.files import exclusive, is_run, run_of, write_json
from ofax.common.journal import Journal
from ofax.common.privacy import lasting_location
from ofax.errors import OfaxError
from ofax.evaluation.answers import ACCURACIES
from ofax.evaluation.guessing import Guesser
from ofax.evaluation.rows import Row
from ofax.evaluation.statistics.lead import against_guessing
from ofax.jobs.folds import Member, divide
from ofax.jobs.settings import LabelAudit
from ofax.jobs.splits import Selection
from ofax.jobs.train import start
from ofax.models.loading import local_folder, names_ofa
from ofax.models.options import Asking
from ofax.models.store import backbone_of, is_pretrained, read_traits
from ofax.models.vlm.model import NeedsOwnCode
from ofax.predict import Predictor
from ofax.records import Prediction
from ofax.results import Guess
from trainer.run.folder import RunFolder
from trainer.settings.config import TrainConfig, read_settings, resolve

_KEPT_FROM_THE_RUN = ("resolution", "boxes", "image_tiles", "max_pixels", "quantize", "instruction")
_ANSWERS_ALONE = {
    "explanations": False,
    "all_explanations": False,
    "reason_first": False,
    "reply_format": None,
    "moved_copies": None,
    "weights": None,
    "stop_after": None,
    "test": False,
    "register": None,
}
_ROWS_PER_SAVE = 256
_MOST_EXPLAINED = 1000


@dataclass(frozen=True)
class _Origin:
    """What --model was before it saw any of the task's labels."""

    settings: dict[str, Any]
    explains: bool
    """Whether --model itself can explain an answer that it is given."""


def audit_labels(settings: LabelAudit) -> DoubtfulLabels:
    task, datasets = _open_task(settings)
    origin = _origin(settings.model, task)
    out = settings.out or _default_out(settings.model, task)
    stated = read_settings(settings.config) if settings.config else {}
    content = repr((datasets["train"].manifest.fingerprint, origin, stated, settings.folds))
    identity = hashlib.sha256(content.encode()).hexdigest()[:12]
    with exclusive(out / ".lock", f"Another audit is writing {out}."):
        if (out / LIST).exists() and (finished := read_list(out))["identity"] == identity:
            return finished
        work = out / f"folds-{identity}"
        members = divide(datasets, settings.folds)
        journal = Journal(work / "judged.jsonl")
        for fold in range(settings.folds):
            own = [member for member in members if member.fold == fold]
            if todo := [member for member in own if member.key not in journal]:
                log.info(f"Fold {fold + 1} of {settings.folds}: training without its pictures.")
                config = _fold_config(settings, origin, own, work / f"fold-{fold + 1}")
                _judge(_trained(config, settings.ranks), todo, journal)
                shutil.rmtree(config.run_folder)
        guess = _lead(members, journal, settings.folds)
        judged = {m.key: weighed(journal[m.key], m.example, guess) for m in members}
        members.sort(key=lambda member: (rank(judged[member.key]), member.key))
        doubts = [judged[member.key] for member in members]
        if origin.explains:
            doubts = _explained(settings, members, doubts)
        result: DoubtfulLabels = {
            "format_version": FORMAT_VERSION,
            "task": task,
            "data": lasting_location(settings.data),
            "out": str(out),
            "identity": identity,
            "folds": settings.folds,
            "guess": guess,
            "too_weak": all(doubt["too_weak"] for doubt in doubts),
            "conclusion": conclusion(doubts, guess),
            "rows": doubts,
        }
        write_json(out / LIST, result)
        shutil.rmtree(work)
    return result


def _open_task(settings: LabelAudit) -> tuple[str, dict[str, ShardDataset]]:
    opened = Selection(settings.data, settings.task).open()
    task, *others = dict.fromkeys(task for task, _ in opened)
    if others:
        raise OfaxError(f"This audit takes one task. Give --task {task}, or {others[0]}.")
    datasets = {split: dataset for (_, split), dataset in opened.items()}
    if "train" not in datasets:
        raise OfaxError(f"{task} has no training rows, and this audit trains on them. Add some.")
    return task, datasets


def _default_out(model: str, task: str) -> Path:
    run = run_of(model)
    return run / "audit" / f"{task}-labels" if run else Path("runs", f"{task}-labels")


def _origin(model: str, task: str) -> _Origin:
    with local_folder(model) as folder:
        traits = read_traits(folder) if folder and backbone_of(folder) else None
        if not (folder and traits and task in (*traits.trained_tasks, *traits.lessons)):
            return _Origin({"model": model}, explains=False)
        ran = RunFolder(folder.parent).settings() if is_run(folder.parent) else {}
        root = next(iter(traits.lineage), "")
        if ran and len(traits.lineage) <= 1:
            root = ran["model"]
        elif ran and root.startswith("./"):  # A lineage has only the last name of a folder.
            root = _origin(ran["model"], task).settings["model"]
        elif not root or root.startswith("./"):
            raise OfaxError(
                f"{model} does not say where the model lies that it was trained from. Give that "
                "one as --model."
            )
        kept = {name: ran.get(name) for name in _KEPT_FROM_THE_RUN}
        explains = traits.reply_format.answer_leads and task not in traits.bare_tasks
        return _Origin({"model": root, "from_scratch": not is_pretrained(folder), **kept}, explains)


def _fold_config(
    settings: LabelAudit, origin: _Origin, members: Sequence[Member], out: Path
) -> TrainConfig:
    task = members[0].example.task
    left_out = out.with_suffix(".csv")
    write_exclusions(left_out, [(task, m.example.id) for m in members if m.split == "train"])
    places = {"task": task, "data": settings.data, "out": out, "exclude": left_out}
    caching = {"cache_dir": settings.cache_dir, "cache_gb": settings.cache_gb}
    if settings.cache_dir is None and not names_ofa(origin.settings["model"]):
        caching["cache_dir"] = out.parent / "tower-cache"
    flags = {"model": origin.settings["model"], **places, **_ANSWERS_ALONE}
    return resolve(flags, settings.config, {"fit_schedule": True, **origin.settings, **caching})


def _trained(config: TrainConfig, ranks: int) -> Predictor:
    run = start(config, ranks)
    if not run.finished:
        signal.raise_signal(run.signal)
        raise OfaxError("The audit is paused. The same command resumes it.")
    asking = config.asking(run.model, RunFolder(run.folder).choices()["precision"])
    return Predictor.load(asking)


def _judge(predictor: Predictor, members: Sequence[Member], journal: Journal) -> None:
    predictor.decoding = predictor.decoding.overridden({"rank_answers": True})
    with progress("judging labels", len(members), unit=" rows", leave=False) as bar:
        for split, own in itertools.groupby(members, lambda member: member.split):
            while some := list(itertools.islice(own, _ROWS_PER_SAVE)):
                doubts = doubts_about(predictor, [m.dataset[m.place] for m in some], split)
                journal.add({m.key: doubt for m, doubt in zip(some, doubts, strict=True)})
                bar.update(len(some))


def _lead(members: Sequence[Member], judged: Journal, folds: int) -> Guess | None:
    """The guess, too, is made without a fold's own labels."""
    rows: list[Row] = []
    for fold in range(folds):
        own = [
            Row(m.example, Prediction(m.key, judged[m.key]["likelier"]), m.photo)
            for m in members
            if m.fold == fold
        ]
        taught = (m.example for m in members if m.fold != fold and m.split == "train")
        rows += map(Guesser(taught, own), own)
    return against_guessing([rows], ACCURACIES["any"])


def _explained(
    settings: LabelAudit, members: Sequence[Member], doubts: Sequence[Doubt]
) -> list[Doubt]:
    count = min(sum(map(is_disputed, doubts)), _MOST_EXPLAINED)
    if not count:
        return list(doubts)
    caching = settings.model_dump(include={"cache_dir", "cache_gb"}, exclude_none=True)
    try:
        predictor = Predictor.load(Asking.parse({"model": settings.model, **caching}))
    except NeedsOwnCode:  # The list stands without its reasons.
        return list(doubts)
    explained: list[Doubt] = []
    for first in progress("explaining", iterable=range(0, count, _ROWS_PER_SAVE), leave=False):
        some = slice(first, min(first + _ROWS_PER_SAVE, count))
        examples = [member.dataset[member.place] for member in members[some]]
        explained += with_reasons(predictor, examples, doubts[some])
    return [*explained, *doubts[count:]]
