"""A rehearsal of a job, in a folder of its own: all that could fail on day two, in minutes.

It is the real loop on the real settings. Step 1 takes the largest rows, and is saved. After a
resume, so that the optimizer's state is there too, step 2 takes them again. The steps after that
are the run's own, and are timed. Then come a validation, an export, the scorer and MLflow.
"""

import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from datasets_wds.stream import stream
from ofax.common.console import log, table
from ofax.common.hardware import is_gpu, release_memory
from ofax.errors import OfaxError
from ofax.evaluation.reporting.notes import describe_unavailable
from ofax.evaluation.reporting.report import REPORT, write_report
from ofax.evaluation.rows import Results, make_row
from ofax.evaluation.score import score
from ofax.evaluation.settings import Scoring
from ofax.predict import Predictor
from ofax.tracking.registry import register
from ofax.tracking.store import connect
from trainer.checkpoints.files import FROZEN
from trainer.data import Data, open_data, with_choices
from trainer.distributed.ranks import Ranks, join
from trainer.distributed.signals import handling_stop_signals
from trainer.hardware.plan import advice_on_memory_errors
from trainer.hardware.zero import GIB
from trainer.loop import fit_opened
from trainer.run.folder import STEPS, VALIDATIONS, RunFolder
from trainer.run.registration import mlflow_run
from trainer.settings.config import TrainConfig
from trainer.setup import identity, open_run

_SCORED_ROWS = 4
_ENDS_SOONER = (
    "That time is for the cap. A model that learns validates more quickly, and ends sooner."
)


@dataclass(frozen=True)
class Forecast:
    """What the real run will take, for the steps that it has left."""

    ranks: int
    micro_batch_size: int
    zero_stage: int
    precision: str
    compiled: bool
    examples_per_second: float
    peak_memory_gb: float
    hours: float
    validation_hours: float
    disk_gb: float
    free_disk_gb: float
    warnings: list[str]

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def describe(self) -> str:
        how = f"{self.precision}, ZeRO stage {self.zero_stage}"
        if self.compiled:
            how += ", compiled"
        rows = [
            ["micro-batch", f"{self.micro_batch_size} on each of {self.ranks} rank(s); {how}"],
            ["speed", f"{self.examples_per_second:,.1f} examples a second"],
            ["peak memory", f"{self.peak_memory_gb:.1f} GiB on a rank, with the largest rows"],
            ["disk", f"{self.disk_gb:.1f} GiB, of {self.free_disk_gb:,.0f} that are free"],
            [
                "time",
                f"at most {_time(self.hours)}, of which {_time(self.validation_hours)} validate",
            ],
        ]
        return "\n".join([table(["The real run:", ""], rows, labels=2), *self.warnings])

    def require_disk(self) -> None:
        if self.disk_gb > self.free_disk_gb:
            raise OfaxError(
                "The run would fill its disk. Make room, choose another --out, or lower "
                "--keep-checkpoints."
            )


def _time(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"


def dry_run(config: TrainConfig) -> Forecast | None:
    """Every rank calls it. The first gets the forecast."""
    ranks, real = join(), RunFolder(config.run_folder)
    config = ranks.on_first(lambda: _as_it_would_run(config, real, ranks))
    on_gpu = is_gpu(ranks.device)
    last = min(12 if on_gpu else 3, config.max_steps)
    short = (256 if on_gpu else 8) * ranks.count
    with _scratch_beside(real.path, ranks) as scratch:
        rehearsal = config.replace(eval_every=last if config.eval_every else 0).settle(
            out=scratch.path,
            val_rows=min(short, config.val_rows or short),
            save_every=last,
            keep_checkpoints=2,
            log_every=1,
            profile=False,
        )
        peaks = []
        for pause in (1, last):
            paused = rehearsal.replace(stop_after=pause)
            with advice_on_memory_errors(paused, ranks), open_run(paused, ranks) as setup:
                data = setup.data
                largest_first = dataclasses.replace(setup, largest_steps=2)
                result = fit_opened(largest_first, None, {"dry_run": "true"})
            if result.signal:
                raise KeyboardInterrupt
            peaks += ranks.on_first(lambda: scratch.info()["peak_memory_gb"])

        def conclude() -> Forecast:
            warnings = _try_scorer(scratch, data, config)
            _try_mlflow(scratch, config)
            return _forecast(config, real, scratch, data, max(peaks), warnings)

        forecast = ranks.on_first(conclude)
    log.info(f"The dry run passed. It wrote nothing in {real.path}.")
    return forecast if ranks.first else None


def _as_it_would_run(config: TrainConfig, real: RunFolder, ranks: Ranks) -> TrainConfig:
    """Refuses a folder that the real run would refuse, and takes over what a resume would keep."""
    if config.epochs and not config.data:
        raise OfaxError("The demo's data is not drawn yet. Rehearse it with --max-steps.")
    config = real.with_kept_defaults(config)
    if config.data:
        config = with_choices(config)
    if config.data and real.check(config, identity(config, open_data(config), ranks)):
        if real.info()["finished"] and config.max_steps == real.settings()["max_steps"]:
            log.warning(f"{real.path} has finished, so the real command would train nothing.")
        kept = real.choices() if real.has_progress() else {}
        if kept.get("ranks") == ranks.count:
            names = ("precision", "zero_stage", "micro_batch_size")
            settled = {
                **{name: kept[name] for name in names},
                "compile": kept.get("compiled", False),
            }
            fields = TrainConfig.fields()
            left_open = [name for name in settled if getattr(config, name) == fields[name].default]
            return config.settle(**{name: settled[name] for name in left_open})
    return config


@contextmanager
def _scratch_beside(run: Path, ranks: Ranks) -> Iterator[RunFolder]:
    """On the same disk, and with the same MLflow store."""
    path = run.resolve().with_name(f".{run.resolve().name}.dry-run")

    def interrupt(_number: int, _frame: object) -> None:
        raise KeyboardInterrupt

    with handling_stop_signals(interrupt):  # Left alone, SIGTERM would skip the clearing up.
        ranks.on_first(lambda: shutil.rmtree(path, ignore_errors=True))
        try:
            yield RunFolder(path)
        finally:  # On every rank, because a launcher may end the first before it gets here.
            shutil.rmtree(path, ignore_errors=True)


def _try_scorer(scratch: RunFolder, data: Data, config: TrainConfig) -> list[str]:
    """Opens the export, and takes a few rows of each task all the way to a report."""
    release_memory()
    datasets = data.train | data.held_out("val")
    examples = [e for d in datasets.values() for e in itertools.islice(stream(d), _SCORED_ROWS)]
    predictor = Predictor.load(config.asking(scratch.model, scratch.choices()["precision"]))
    rows = list(map(make_row, examples, predictor.predict(examples)))
    scores = score(Results(rows), Scoring(bertscore_model=config.bertscore_model))
    write_report(scratch.path / REPORT, scores, rows, examples, "val")
    return describe_unavailable(scores["missing"])


def _try_mlflow(scratch: RunFolder, config: TrainConfig) -> None:
    """The user's store must take a run and a file. A version goes only to a store of our own."""
    with mlflow_run(scratch, "Start it, or correct MLFLOW_TRACKING_URI.") as (uri, run_id):
        client = connect(uri)
        if config.register_as:
            client.log_text(run_id, "A dry run.", "dry-run.txt")
            client.search_registered_models(max_results=1)
        client.delete_run(run_id)
    if config.register_as:
        with tempfile.TemporaryDirectory(dir=scratch.path) as folder:
            own = f"sqlite:///{folder}/mlflow.db"
            client = connect(own, registry=own)
            experiment = client.create_experiment("dry-run", Path(folder).as_uri())
            run_id = client.create_run(experiment).info.run_id
            register(scratch.model, config.register_as, client, run_id, {})


def _forecast(
    config: TrainConfig,
    real: RunFolder,
    scratch: RunFolder,
    data: Data,
    peak: float,
    warnings: list[str],
) -> Forecast:
    steps, chosen = scratch.rows(STEPS), scratch.choices()
    speed = median(row["examples_per_second"] for row in steps[2:] or steps)
    done = max((row["step"] for row in real.rows(STEPS)), default=0) if real.has_progress() else 0
    left, validating = config.max_steps - done, 0.0
    for validation in scratch.rows(VALIDATIONS):
        seen = sum(task["examples"] for task in validation["tasks"].values())
        rows = data.val_rows(config.val_rows)
        validating = -(-left // config.eval_every) * validation["seconds"] * rows / seen
    newest = next(scratch.checkpoints.glob("step-*"))
    # One more checkpoint, and one more model, exist while each replaces its forerunner.
    disk = (config.keep_checkpoints + 1) * _bytes(newest) + 2 * _bytes(scratch.model)
    if (frozen := (newest / FROZEN).stat()).st_nlink > 1:  # All checkpoints share that file.
        disk -= config.keep_checkpoints * frozen.st_size
    disk += _bytes(scratch.model) if config.register_as else 0
    free = shutil.disk_usage(scratch.path).free + _bytes(scratch.path) + _bytes(real.path)
    return Forecast(
        **{name: value for name, value in chosen.items() if name != "device"},
        examples_per_second=speed,
        peak_memory_gb=peak,
        hours=(left * config.batch_size / speed + validating) / 3600,
        validation_hours=validating / 3600,
        disk_gb=disk / GIB,
        free_disk_gb=free / GIB,
        warnings=[*warnings, *([_ENDS_SOONER] if config.stop_when_learnt else [])],
    )


def _bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
