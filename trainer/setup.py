"""Everything before step 1. Cheap checks come first, so that a mistake is told at once."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from datasets_wds.dataset import ShardDataset
from datasets_wds.loader import Step, StepLoader
from ofax.console import log
from ofax.errors import OfaxError
from ofax.exclusions import read_exclusions
from ofax.files import exclusive, write_json
from ofax.hardware import tune_allocator
from ofax.models.loading import load_model
from ofax.records import SPLITS
from sharding.verify import verify
from trainer import checkpoint
from trainer.config import TrainConfig
from trainer.data import Data, make_demo_data, open_data
from trainer.ds_config import deepspeed_config
from trainer.engine import Engine
from trainer.ranks import Ranks
from trainer.run_folder import RunFolder
from trainer.tracking import Tracker

_FORK_BELOW = 50_000_000
"""Forked workers would double the memory of a larger model that trains on a CPU."""


@dataclass(frozen=True)
class Setup:
    config: TrainConfig
    ranks: Ranks
    folder: RunFolder
    data: Data
    validation: dict[str, ShardDataset]
    resume_from: checkpoint.Checkpoint | None
    step: int
    finished: bool


@contextmanager
def open_run(config: TrainConfig, ranks: Ranks) -> Iterator[Setup]:
    """Holds the run's folder against other jobs for as long as the block lasts."""
    folder = RunFolder(config.run_folder)
    with ExitStack() as stack:

        def claim() -> dict[str, Any]:
            clipping = deepspeed_config(config, ranks.count)["gradient_clipping"]
            data = open_data(config) if config.data else None
            busy = (
                f"Another job is training in {folder.path}. Wait for it, or choose another --out."
            )
            stack.enter_context(exclusive(folder.path / ".lock", busy))
            handler = stack.enter_context(closing(logging.FileHandler(folder.path / "train.log")))
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            log.addHandler(handler)
            stack.callback(log.removeHandler, handler)
            if data is None:
                make_demo_data(folder.path, config.seed)
                data = open_data(config)
            used = SPLITS if config.test else ("train", "val")
            verify(data.storage, data.manifests, contents=False, splits=used)
            _check_held_out(config, data)
            folder.open(config, {**data.fingerprints(), "gradient_clipping": clipping})
            return folder.info()

        info = ranks.on_first(claim)
        data = open_data(config)
        resume_from = None if info["finished"] else checkpoint.find(folder.checkpoints, ranks)
        step = resume_from.state.step if resume_from else info.get("step", 0)
        validation = data.held_out("val") if config.eval_every else {}
        yield Setup(config, ranks, folder, data, validation, resume_from, step, info["finished"])


def _check_held_out(config: TrainConfig, data: Data) -> None:
    def lacking(split: str) -> list[str]:
        return [task for task, manifest in data.manifests.items() if split not in manifest.splits]

    validates = config.eval_every and len(lacking("val")) < len(data.manifests)
    if config.patience and not validates:
        raise OfaxError("--patience needs validation: a val split, and --eval-every above 0.")
    if config.eval_every and lacking("val"):
        outcome = "which is not validated" if validates else "so the last weights are kept"
        log.warning(f"There is no val split of {', '.join(lacking('val'))}, {outcome}.")
    if config.test and lacking("test"):
        raise OfaxError(f"There is no test split of {', '.join(lacking('test'))}. Pass --no-test.")


def build_engine(setup: Setup) -> Engine:
    """The model and its optimizer, as they were at the checkpoint if there is one."""
    config, ranks, saved = setup.config, setup.ranks, setup.resume_from
    ds_config = deepspeed_config(config, ranks.count, saved.state.zero_stage if saved else None)
    if saved and checkpoint.needs_conversion(
        saved, ranks.count, ds_config["zero_optimization"]["stage"]
    ):
        ds_config["checkpoint"] = {"load_universal": True}
    tune_allocator(ranks.device, thrifty=ds_config["zero_optimization"]["stage"] > 0)
    torch.manual_seed(config.seed)
    model = load_model(config)
    model.prepare_training(config)
    if saved:
        checkpoint.restore_untrained(model, saved)
    engine = Engine(model, config, ds_config, ranks)
    if saved:
        checkpoint.restore(engine, saved)
    ranks.on_first(lambda: _record_start(setup, engine, ds_config))
    return engine


def _record_start(setup: Setup, engine: Engine, ds_config: dict[str, Any]) -> None:
    config, folder = setup.config, setup.folder
    folder.rewind(setup.step)
    write_json(folder.path / "ds_config.json", ds_config)
    hardware = {"ranks": setup.ranks.count, "device": setup.ranks.device.type}
    folder.update(hardware={**hardware, "precision": engine.precision, "zero_stage": engine.stage})
    log.info(
        f"Model {config.model}: {engine.parameters:,} parameters, of which "
        f"{engine.trained_parameters:,} train.\n"
        f"{config.max_steps:,} steps of {config.batch_size} examples: {setup.ranks.count} "
        f"{setup.ranks.device.type} rank(s) x {ds_config['gradient_accumulation_steps']} pass(es) "
        f"x {ds_config['train_micro_batch_size_per_gpu']}, {engine.precision}, ZeRO stage "
        f"{engine.stage}.\n"
        f"The mix {'by weights' if config.weights else f'at temperature {config.temperature:g}'}:\n"
        f"{setup.data.describe_mix(config.max_steps * config.batch_size)}"
    )
    if config.exclude:
        listed = sum(map(len, read_exclusions(config.exclude).values()))
        found = sum(len(dataset.left_out) for dataset in setup.data.train.values())
        log.info(
            f"{config.exclude} lists {listed:,} rows. {found:,} of them are training rows, and "
            "left out."
        )
    if config.warmup_steps > config.max_steps:
        log.warning("The warm-up outlasts the run, so --lr is never reached. Lower --warmup-steps.")
    if setup.step:
        log.info(f"Resuming {folder.path} after step {setup.step:,}.")


def start_loader(setup: Setup, engine: Engine) -> AbstractContextManager[Iterator[Step]]:
    config, ranks = setup.config, setup.ranks
    loader = StepLoader(
        setup.data.train,
        setup.data.sampler,
        engine.model.processor,
        steps=range(
            setup.step + 1, min(config.stop_after or config.max_steps, config.max_steps) + 1
        ),
        batch_size=config.batch_size,
        micro_batch_size=config.micro_size(ranks.count),
        rank=ranks.rank,
        ranks=ranks.count,
        explanations=config.explanations,
        all_answers=config.all_answers,
    )
    on_gpu = ranks.device.type == "cuda"
    workers = (4 if on_gpu else 1) if config.workers is None else config.workers
    return loader.start(workers, pin_memory=on_gpu, fork=on_gpu or engine.parameters < _FORK_BELOW)


@contextmanager
def track(setup: Setup, tags: Mapping[str, str]) -> Iterator[None]:
    """Mirrors the run in MLflow while the block lasts."""
    if not setup.ranks.first:
        yield
        return
    tracker, status = Tracker(setup.folder, tags), "FAILED"
    try:
        yield
        status = "FINISHED" if setup.folder.info()["finished"] else "KILLED"
    finally:
        tracker.close(status)
