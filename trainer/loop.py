"""`fit`, the only training loop. The launcher, `ofax train` and sweeps all call it."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from signal import SIGTERM
from typing import Any

import torch

from datasets_wds.loader import Step
from ofax.common.cache import delete_cache
from ofax.common.console import log
from ofax.common.hardware import DTYPES, is_gpu, measure_peak, peak_memory, release_memory
from ofax.errors import OfaxError, abridge
from ofax.models.batch import Batch
from ofax.models.store import model_notes, newer_notes
from trainer.checkpoints.saving import Saver
from trainer.distributed.launch import tell_caller
from trainer.distributed.ranks import join
from trainer.distributed.signals import StopRequest, handling_stop_signals
from trainer.engine import Engine
from trainer.objectives.base import StepRefused
from trainer.optim import learning_rate
from trainer.run.announcing import Pace
from trainer.run.folder import STEPS, VALIDATIONS
from trainer.run.meter import Meter, mean_figures, profiled
from trainer.settings.config import TrainConfig
from trainer.setup import Setup, build_engine, open_run, start_loader, track
from trainer.stopping import last_step, looks_allowed_for, out_of_patience
from trainer.validation import Validator, describe, is_better

MAX_SKIPPED_STEPS = 10

Listener = Callable[[dict[str, Any]], bool]
"""Hears each validation's result on the first rank, and returns whether to go on."""


@dataclass(frozen=True)
class Result:
    step: int
    finished: bool
    signal: int = 0
    """The signal that paused the run, if one did."""


def fit(
    config: TrainConfig, listener: Listener | None = None, tags: Mapping[str, str] | None = None
) -> Result:
    """Trains from where the run's folder says, to its end or a pause. `tags` go to MLflow."""
    with open_run(config, join()) as setup:
        result = fit_opened(setup, listener, tags or {})
        if result.finished and setup.ranks.first and not setup.folder.in_sweep:
            delete_cache(setup.folder.cache)
    release_memory()  # A notebook goes on, and may need the device for the finished model.
    return result


def fit_opened(setup: Setup, listener: Listener | None, tags: Mapping[str, str]) -> Result:
    config = setup.config
    is_paused = bool(config.stop_after and setup.step >= config.stop_after)
    if setup.step == config.stop_after:  # A job may have ended before it merged its adapters.
        is_paused = not setup.ranks.on_first(lambda: newer_notes(setup.folder.model))
    if setup.finished or is_paused:
        with track(setup, tags):  # MLflow may have missed something.
            return Result(setup.step, setup.finished)
    with ExitStack() as stack:
        gpus = [setup.ranks.device] if is_gpu(setup.ranks.device) else []
        stack.enter_context(torch.random.fork_rng(gpus))  # A Python caller keeps its own seed.
        engine = stack.enter_context(closing(build_engine(setup)))
        saver = Saver(engine, setup.folder.checkpoints, config.keep_checkpoints, setup.resume_from)
        trainer = _Trainer(setup, engine, stack.enter_context(closing(saver)), listener)
        stop = StopRequest()
        stack.enter_context(handling_stop_signals(stop.note))
        # The workers may fork, so they start before the tracker's thread does.
        steps = stack.enter_context(start_loader(setup, engine))
        stack.enter_context(track(setup, tags))
        return trainer.run(steps, stop)


class _Trainer:
    def __init__(
        self, setup: Setup, engine: Engine, saver: Saver, listener: Listener | None
    ) -> None:
        self.setup = setup
        self.engine = engine
        self.saver = saver
        self.listener = listener
        self.config = setup.config
        self.ranks = setup.ranks
        self.folder = setup.folder
        self.validator = None
        if setup.validation:
            self.validator = Validator(setup.validation, setup.config, setup.ranks)
        self.skipped: list[int] = []
        self.saved = setup.step
        self.last_step = self._planned_end()
        self.dismissed = False
        """The listener has asked for a pause."""

    def run(self, steps: Iterator[Step], stop: StopRequest) -> Result:
        config = self.config
        if config.profile and self.ranks.first:
            steps = profiled(steps, self.folder.path / "trace.json")
        peak = measure_peak(self.engine.precision, self.ranks.device)
        with closing(Meter(self.setup.step, self.last_step, peak)) as meter:
            steps = meter.waiting.on(steps)
            pace = Pace(self.config, self.setup.data, self.engine.model)
            result = None
            if self.setup.step:  # A resumed run may still owe what follows its checkpoint's step.
                result = self._after(self.setup.step, stop, meter, interrupted=True)
            while result is None:
                step = next(steps)
                interrupted = self._train(step, stop, meter)
                pace.note(step.number, meter.seconds(), self.last_step)
                result = self._after(step.number, stop, meter, interrupted=interrupted)
        self._save(result.step, in_background=False)
        self.saver.finish()
        if self.validator is None and not result.signal:
            if kept := self._kept():
                log.warning(
                    f"{self.folder.model} stays the best validated model, of step "
                    f"{kept['step']:,}. To have later steps considered, resume with "
                    "--eval-every above 0."
                )
            else:
                self._export(result.step, None)
        if result.signal != SIGTERM:  # That job's time may be nearly up.
            self.engine.finish_export(self.folder.model)
        peaks = self.ranks.gather(round(peak_memory(self.ranks.device) / 2**30, 2))
        ending = {"finished": True, "step": result.step} if result.finished else {}
        self.ranks.on_first(lambda: self.folder.update(peak_memory_gb=peaks, **ending))
        return result

    def _after(
        self, step: int, stop: StopRequest, meter: Meter, *, interrupted: bool
    ) -> Result | None:
        """Saves and validates if they are due. Gives a result if the run ends or pauses here."""
        config = self.config
        last = step >= self.last_step
        validates = self.validator is not None and (last or _due(step, config.eval_every))
        self.saver.check()
        with meter.paused():
            if last or (_due(step, config.save_every) and not self.skipped):
                # First, because validation is long, and may be cut short.
                self._save(step, in_background=validates or not last)
            if validates and not self._validate(step, stop):
                return Result(step, False, self.ranks.max(stop.pending()))
        if validates and not last and (end := self._planned_end()) < self.last_step:
            log.info(f"Validation has stopped improving, so the run ends at step {end:,}.")
            self.last_step = end
            meter.end_at(end)
        if step >= self.last_step or (validates and self.ranks.on_first(self._out_of_patience)):
            return Result(step, True)
        signal = self.ranks.max(stop.pending()) if interrupted or validates else 0
        pauses = signal or self.dismissed or step == config.stop_after
        return Result(step, False, signal) if pauses else None

    def _validate(self, step: int, stop: StopRequest) -> bool:
        """False if a request to stop cut it short. A resumed run may have done it already."""
        if self.validator is None or self.ranks.on_first(lambda: self._validated(step)):
            return True
        began = time.perf_counter()
        looks = looks_allowed_for(self.config, 1 + self._validations())
        result = self.validator(self.engine, stop.pending, looks)
        if result is None:
            return False
        result["seconds"] = time.perf_counter() - began
        self.saver.finish()  # Or a crash could leave a model newer than any checkpoint.
        self._record({"step": step, "split": "val", **result, "time": time.time()})
        return True

    def _train(self, step: Step, stop: StopRequest, meter: Meter) -> bool:
        """Takes one step, and says whether any rank has been asked to stop."""
        config, number = self.config, step.number
        torch.manual_seed(_dropout_seed(config.seed, number, self.ranks.rank))
        lr = learning_rate(number, config, self.last_step)
        for_pixels = self.engine.model.processor.waiting
        for_pixels.take()  # Validation's wait is not this step's.
        batches = self._prepared(step)
        outcome = self.engine.step(batches, lr, stop.pending)
        meter.note_wait(for_pixels.take())
        counted = step.batches if batches is step.batches else ()  # Not an objective's own work.
        flops = sum(self.engine.model.flops(batch) or 0 for batch in counted)
        meter.count(config.batch_size, flops, self.engine.objective.progress(outcome.loss))
        ends = number in (1, self.last_step)
        if ends or outcome.skipped or _due(number, config.log_every):
            figures = mean_figures(self.ranks.gather(outcome.tallies))
            row = {"step": number, **outcome.as_row(), **figures, "lr": lr}
            if self.ranks.first:
                row |= {"examples": step.examples, **meter.read(), "time": time.time()}
                self._log(STEPS, row | self.engine.objective.notes())
        self.skipped = [*self.skipped, number] if outcome.skipped else []
        if outcome.skipped:
            log.warning(f"Step {number} is skipped: its loss or its gradient is not finite.")
        scale = self.engine.loss_scale  # While it can still be halved, it may be the cause.
        if len(self.skipped) >= MAX_SKIPPED_STEPS and not (scale and scale.value > 1):
            self.ranks.on_first(self._give_up)
        return outcome.interrupted

    def _log(self, name: str, line: dict[str, Any]) -> None:
        self.folder.append(name, line)
        tell_caller(line)

    def _prepared(self, step: Step) -> Sequence[Batch]:
        try:
            return self.engine.objective.prepare(step, self.ranks, self.engine.whole_model)
        except StepRefused as refusal:
            self._save(step.number - 1, in_background=False)
            self.saver.finish()
            kept = f"The run is saved at step {self.saved:,}. " if self.saved else ""
            raise OfaxError(f"{refusal}\n{kept}Mend that, and the same command goes on.") from None

    def _give_up(self) -> None:
        lines = []
        for number in self.skipped:
            draws = self.setup.data.sampler.step(number, self.config.batch_size)
            ids = (f"{d.task}:{self.setup.data.train[d.task][d.example].id}" for d in draws)
            lines.append(f"step {number}: {' '.join(ids)}")
        raise Diverged(
            f"The loss or its gradient was not finite for {len(lines)} steps in a row. Lower --lr, "
            f"or look at these examples:{abridge(lines)}"
        )

    def _validated(self, step: int) -> bool:
        return any(row["step"] == step for row in self.folder.rows(VALIDATIONS))

    def _kept(self) -> dict[str, Any] | None:
        """The kept model's validation. The model itself holds it, so no crash can part the two."""
        return self.ranks.on_first(lambda: model_notes(self.folder.model).get("validation"))

    def _record(self, result: dict[str, Any]) -> None:
        """Keeps the model if it is the best so far, and tells the listener."""
        kept = self._kept()
        best = not kept or is_better(result, kept)
        if best or not self.config.keep_best:
            self._export(result["step"], result)
        if self.ranks.first:
            self._log(VALIDATIONS, result)
            log.info(describe(result, best and self.config.keep_best))
        going_on = self.ranks.on_first(lambda: self.listener is None or self.listener(result))
        self.dismissed = not going_on

    def _validations(self) -> int:
        return self.ranks.on_first(lambda: len(self.folder.rows(VALIDATIONS)))

    def _planned_end(self) -> int:
        def planned() -> int:
            return last_step(
                self.config, self.folder.rows(VALIDATIONS), self.folder.lengthened_at()
            )

        return self.ranks.on_first(planned)

    def _out_of_patience(self) -> bool:
        results = self.folder.rows(VALIDATIONS)
        if exhausted := out_of_patience(self.config, results, self.folder.lengthened_at()):
            log.info(f"Stopping early: no better score in {self.config.patience} validation(s).")
        return exhausted

    def _export(self, step: int, validation: dict[str, Any] | None) -> None:
        notes: dict[str, Any] = {"step": step, "validation": validation, "task": self.config.task}
        held = "fp32" if self.config.frozen_fp32 else self.engine.precision
        notes["base_dtype"] = str(DTYPES[held]).removeprefix("torch.")
        if changes := self.ranks.on_first(self.folder.code_changes):
            notes["reward_changed_after"] = changes
        notes["examples"] = {task: len(rows) for task, rows in self.setup.data.train.items()}
        notes |= self.config.objective_settings.model_dump()
        if self.config.quantize:
            notes["quantize"] = self.config.quantize
        if validation and validation.get("temperatures"):
            notes["temperatures"] = validation["temperatures"]
        self._keep_disk_margin()
        self.engine.export(self.folder.model, {**notes, **self.setup.data.fingerprints()})

    def _save(self, step: int, *, in_background: bool) -> None:
        self.ranks.on_first(self.folder.sync_logs)
        if step != self.saved:
            self._keep_disk_margin()
            self.saver.save(step, in_background=in_background)
            self.saved = step

    def _keep_disk_margin(self) -> None:
        """For the small files that libraries write. Our own large ones make room as they go."""
        for cache in self.setup.caches:
            cache.keep_margin()


class Diverged(OfaxError):
    """Training cannot go on at this learning rate, or with these examples."""


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _dropout_seed(seed: int, step: int, rank: int) -> int:
    """Seeding each step afresh leaves no generator state to save."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{step}/{rank}".encode()).digest()[:7])
