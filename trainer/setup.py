"""Everything before step 1. Cheap checks come first, so that a mistake is told at once."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from datasets_wds.dataset import ShardDataset
from datasets_wds.loader import Step, StepLoader
from datasets_wds.workers import prepared_steps
from ofax.audits.exclusions import read_exclusions
from ofax.common.cache import DiskCache
from ofax.common.console import log, owns_process
from ofax.common.files import exclusive, write_json
from ofax.common.hardware import autocast, forget_peak, is_gpu, release_memory, tune_allocator
from ofax.errors import OfaxError
from ofax.measures.fingerprint import fingerprint
from ofax.models.base import Backbone
from ofax.models.options import Caching
from ofax.records import SPLITS, Inputs
from ofax.tasks import get_task
from sharding.verify import verify
from trainer.checkpoints import files as checkpoint
from trainer.checkpoints import resuming
from trainer.checkpoints.frozen import rebuild_frozen
from trainer.checkpoints.opening import open_model
from trainer.data import Data, make_demo_data, open_data, with_choices
from trainer.distributed.ranks import Ranks
from trainer.engine import Engine
from trainer.hardware import choices, compiling
from trainer.hardware.largest import Largest, find_candidates, rank_candidates
from trainer.hardware.trial import Trial
from trainer.run.announcing import describe_choices
from trainer.run.folder import RunFolder
from trainer.run.tracking import Tracker
from trainer.settings.choosing import FEWEST_VAL_ROWS
from trainer.settings.config import TrainConfig
from trainer.settings.ds_config import deepspeed_config, stated_stage
from trainer.settings.effects import describe_idle
from trainer.settings.groups import GPU_WORKERS

_AIMING_ROWS = 16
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
    caches: list[DiskCache]
    """They give way to the run's own files."""
    largest_steps: int = 0
    """In a dry run, how many of the first steps take the largest rows in place of their own."""


@contextmanager
def open_run(config: TrainConfig, ranks: Ranks) -> Iterator[Setup]:
    """Holds the run's folder against other jobs for as long as the block lasts."""
    folder = RunFolder(config.run_folder)
    code = ranks.on_first(lambda: _fingerprint_functions(config))
    with ExitStack() as stack:
        config = ranks.on_first(functools.partial(_claim, folder, config, ranks, stack))
        info = ranks.on_first(folder.info)
        data = open_data(config)
        resume_from = None
        if not info["finished"]:
            rebuild = functools.partial(rebuild_frozen, config, folder, ranks.device)
            resume_from = checkpoint.find(folder.checkpoints, ranks, rebuild)
        step = resume_from.state.step if resume_from else info.get("step", 0)
        ranks.on_first(lambda: folder.note_code(code, step))
        validation = data.held_out("val") if config.eval_every else {}
        caches = [data.cache] if data.cache else []
        yield Setup(
            config, ranks, folder, data, validation, resume_from, step, info["finished"], caches
        )


def _fingerprint_functions(config: TrainConfig) -> dict[str, str]:
    """This also shows that the user's code can be read."""
    names = config.objective_settings.function_names()
    return {name: fingerprint(config.functions[name].function) for name in names}


def _claim(folder: RunFolder, config: TrainConfig, ranks: Ranks, stack: ExitStack) -> TrainConfig:
    """Checks the run and locks its folder, until `stack` closes. Returns the settled settings."""
    if config.data:
        config = with_choices(folder.with_kept_defaults(config))
    deepspeed_config(config, ranks.count)
    busy = f"Another job is training in {folder.path}. Wait for it, or choose another --out."
    stack.enter_context(exclusive(folder.path / ".lock", busy))
    stack.enter_context(folder.keeping_messages())
    if not config.data:
        make_demo_data(folder.path, config.seed)
        config = with_choices(folder.with_kept_defaults(config))
    data = open_data(config)
    used = SPLITS if config.test else ("train", "val")
    verify(data.storage, data.manifests, contents=False, splits=used)
    _check_held_out(config, data)
    folder.open(config, identity(config, data, ranks))
    return config


def identity(config: TrainConfig, data: Data, ranks: Ranks) -> dict[str, Any]:
    """What decides a run's result besides its settings."""
    clipping = deepspeed_config(config, ranks.count)["gradient_clipping"]
    return {**data.fingerprints(), "gradient_clipping": clipping}


def _check_held_out(config: TrainConfig, data: Data) -> None:
    def lacking(split: str) -> list[str]:
        return [task for task, manifest in data.manifests.items() if split not in manifest.splits]

    validates = config.eval_every and len(lacking("val")) < len(data.manifests)
    if config.patience and not validates:
        raise OfaxError("--patience needs validation: a val split, and --eval-every above 0.")
    for warning in describe_idle(config, validates=bool(validates)):
        log.warning(warning)
    if config.eval_every and lacking("val"):
        outcome = "which is not validated" if validates else "so the last weights are kept"
        log.warning(f"There is no val split of {', '.join(lacking('val'))}, {outcome}.")
    if validates and (rows := data.val_rows(config.val_rows)) < FEWEST_VAL_ROWS:
        log.warning(
            f"Validation has only {rows} row(s). It takes {FEWEST_VAL_ROWS} to choose the run's "
            "length, or to calibrate the model's confidence: add rows, or hold more out with a "
            "split column."
        )
    if config.test and lacking("test"):
        raise OfaxError(f"There is no test split of {', '.join(lacking('test'))}. Pass --no-test.")


def build_engine(setup: Setup) -> Engine:
    """The model and its optimizer, as they were at the checkpoint if there is one."""
    ranks, saved = setup.ranks, setup.resume_from
    earlier = ranks.on_first(setup.folder.choices) if saved else {}
    if saved:
        earlier["zero_stage"] = saved.state.zero_stage
    release_memory()
    torch.manual_seed(setup.config.seed)
    log.info(f"Opening {saved.folder if saved else setup.config.model}")
    model = open_model(setup.config, setup.folder, saved)
    model.revise(temperatures={}, cautions={})  # They belong to the weights that were validated.
    model.revise(inputs=Inputs.covering([each.inputs for each in setup.data.manifests.values()]))
    model.prepare_training(setup.config)
    if not saved:
        is_new = not model.traits.trained_tasks
        model.revise(**ranks.on_first(lambda: _traits_to_learn(setup, model)))
        ranks.on_first(lambda: _check_longest_rows(setup, model))
        if is_new and model.traits.pointing_tasks:
            model.order_location_tokens()
    config = choices.settle(setup.config, ranks, earlier)
    if config.quantize and stated_stage(config) == 3:
        raise OfaxError("ZeRO-3 cannot divide 4-bit weights. Use --zero-stage 2, or no --quantize.")
    if saved:
        resuming.restore_untrained(model, saved)
    tune_allocator(ranks.device, return_freed=choices.possible_stages(config, ranks.count)[0] > 0)
    model.hold_for_training(config, config.precision, ranks.device)
    if is_gpu(ranks.device):
        config = choices.fit_to_device(
            config, Trial(model, largest_rows(setup, model), ranks, config), ranks
        )
        release_memory()
    ds_config = deepspeed_config(config, ranks.count)
    stage = ds_config["zero_optimization"]["stage"]
    if saved and resuming.needs_conversion(saved, ranks.count, stage):
        ds_config["checkpoint"] = {"load_universal": True}
    _open_cache(setup, config, model)
    if config.lora and config.lora_start == "data" and not saved:
        _aim_adapters(setup, config, model)
    if stage < 3:  # ZeRO-3 takes each weight to the device as it divides it.
        model.to(ranks.device)
    compiled = _compile(setup, config, model, earlier)
    forget_peak(ranks.device)  # The trial fills the device on purpose.
    engine = Engine(model, config, ds_config, ranks)
    if saved:
        resuming.restore(engine, saved)
    engine.objective.start(setup.data.train, ranks)
    ranks.on_first(lambda: _record_start(setup, engine, ds_config, compiled))
    return engine


def _traits_to_learn(setup: Setup, model: Backbone) -> dict[str, Any]:
    """Checkpoints keep them, as the finished model does."""
    config = setup.config
    survey = setup.data.survey(config)
    traits: dict[str, Any] = {
        "trained_tasks": config.tasks,
        "decoding": config.decoding.model_dump(exclude_defaults=True),
        "lessons": survey.lessons(model.traits.lessons),
        "bare_tasks": survey.bare_tasks() if config.fit_schedule else (),
    }
    if pointing := survey.pointing_tasks(model.traits.pointing_tasks):
        model.revise(pointing_tasks=pointing, box_form=model.processor.box_form.name)
        traits |= {"pointing_tasks": pointing, "box_form": model.traits.box_form}
    if config.fit_schedule and config.max_new_tokens is None:
        needed = 3 * survey.longest_reply(model.processor) // 2
        traits["max_new_tokens"] = min(
            max(needed, model.traits.max_new_tokens), model.max_positions
        )
    return traits


def _aim_adapters(setup: Setup, config: TrainConfig, model: Backbone) -> None:
    """Every rank takes the same rows. As in validation, the device holds the whole model."""
    log.info(f"Reading {_AIMING_ROWS} rows, to start the adapters from.")
    loader, device = _loader(setup, model, 1), setup.ranks.device
    prompts = map(loader.prompt, setup.data.sampler.step(1, _AIMING_ROWS))
    batches = [batch.to(device) for batch in model.processor.batches(prompts, 1)]
    with autocast(config.precision, device):
        model.to(device).aim_adapters(batches)
    if stated_stage(config) == 3:
        model.to("cpu")


def _check_longest_rows(setup: Setup, model: Backbone) -> None:
    """The loader would refuse one that is too long only in its turn, perhaps days from now."""
    own = {task: rows for task, rows in setup.data.train.items() if not get_task(task).published}
    if own and not setup.config.cut_long_rows:
        loader = _loader(setup, model, 1)
        for draw in find_candidates(own).draws:
            loader.prompt(draw)


def largest_rows(setup: Setup, model: Backbone) -> Largest:
    """Every rank calls it."""
    candidates = setup.ranks.on_first(lambda: find_candidates(setup.data.train))
    rows = setup.data.rows
    if candidates.rows_seen < rows:
        log.info(f"The largest rows were sought among {candidates.rows_seen:,} of {rows:,}.")
    return rank_candidates(candidates, _loader(setup, model, 1).prompt, model.processor)


def _open_cache(setup: Setup, config: TrainConfig, model: Backbone) -> None:
    if config.cache_gb == 0:
        return
    caching = Caching(cache_dir=config.cache_dir or setup.folder.cache, cache_gb=config.cache_gb)
    if cache := model.cache_features(caching, config.precision, setup.ranks.device):
        setup.caches.append(cache)
    elif config.cache_dir and not setup.caches:
        log.warning("--cache-dir does nothing here: it is for a transformers model's frozen tower.")


def _compile(
    setup: Setup, config: TrainConfig, model: Backbone, earlier: Mapping[str, Any]
) -> bool:
    ranks, saved = setup.ranks, setup.resume_from
    remaining = (config.max_steps - setup.step) * config.batch_size // ranks.count
    if not choices.tries_compiling(config, model, ranks.device, remaining, earlier):
        return False
    if stated_stage(config) == 3:  # The check would need the whole model on one device.
        log.warning("Under ZeRO-3 the model is compiled without a check.")
        model.set_compiled(True)
        return True
    if saved:
        resuming.restore_trained(model, saved)
    first = next(_loader(setup, model, config.micro_size(ranks.count)).load())
    return compiling.adopt(model, first.batches[0], config, ranks)


def _record_start(setup: Setup, engine: Engine, ds_config: dict[str, Any], compiled: bool) -> None:
    folder = setup.folder
    folder.rewind(setup.step)
    write_json(folder.path / "ds_config.json", ds_config)
    hardware = {
        "ranks": setup.ranks.count,
        "device": setup.ranks.device.type,
        "precision": engine.precision,
        "zero_stage": engine.stage,
        "micro_batch_size": engine.micro_batch_size,
        "compiled": compiled,
    }
    folder.update(hardware=hardware)
    _announce(setup, engine, ds_config["gradient_accumulation_steps"], compiled)


def _announce(setup: Setup, engine: Engine, passes: int, compiled: bool) -> None:
    config, folder = setup.config, setup.folder
    log.info(
        f"Model {config.model}: {engine.parameters:,} parameters, of which "
        f"{engine.trained_parameters:,} train.\n"
        f"{'At most ' if config.stop_when_learnt else ''}"
        f"{config.max_steps:,} steps of {config.batch_size} examples: {setup.ranks.count} "
        f"{setup.ranks.device.type} rank(s) x {passes} pass(es) "
        f"x {engine.micro_batch_size}, {engine.precision}, ZeRO stage {engine.stage}"
        f"{', compiled' if compiled else ''}.\n"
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
    if config.fit_schedule and not setup.step:
        log.info(describe_choices(config, folder.chosen() or (), engine.model))
    if setup.step:
        log.info(f"Resuming {folder.path} after step {setup.step:,}.")


def _loader(setup: Setup, model: Backbone, micro_batch_size: int) -> StepLoader:
    config, ranks = setup.config, setup.ranks
    return StepLoader(
        setup.data.train,
        setup.data.sampler,
        model.processor,
        steps=range(
            setup.step + 1, min(config.stop_after or config.max_steps, config.max_steps) + 1
        ),
        batch_size=config.batch_size,
        micro_batch_size=micro_batch_size,
        rank=ranks.rank,
        ranks=ranks.count,
        explanations=config.explanations,
        all_answers=config.all_answers,
        all_explanations=config.all_explanations,
        shuffle_choices=config.shuffle_choices,
        cut_long_rows=config.cut_long_rows,
        answer_weight=config.answer_weight,
        moved_copies=0 if config.objective_settings.generates else config.moved_copies,
        explained_tasks=()
        if config.objective_settings.generates
        else config.kept_explaining(model.traits),
    )


def start_loader(setup: Setup, engine: Engine) -> AbstractContextManager[Iterator[Step]]:
    loader, workers = _loader(setup, engine.model, engine.micro_batch_size), setup.config.workers
    if setup.largest_steps:
        largest = largest_rows(setup, engine.model).step(loader.batch_size, loader.ranks)
        loader.planted = dict.fromkeys(range(1, setup.largest_steps + 1), largest)
    on_gpu = is_gpu(setup.ranks.device)
    workers = (GPU_WORKERS if on_gpu else 1) if workers is None else workers
    fork = on_gpu or engine.parameters < _FORK_BELOW
    if not (fork or owns_process() or setup.config.workers):
        workers = 0  # A spawned worker would run the caller's script again.
    return prepared_steps(loader, workers, pin_memory=on_gpu, fork=fork)


@contextmanager
def track(setup: Setup, tags: Mapping[str, str]) -> Iterator[None]:
    """Mirrors the run in MLflow while the block lasts."""
    if not setup.ranks.first:
        yield
        return
    tracker = Tracker(setup.folder, tags)
    status = "FAILED"
    try:
        yield
        status = "FINISHED" if setup.folder.info()["finished"] else "KILLED"
    finally:
        tracker.close(status)
