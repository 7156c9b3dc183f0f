"""Reads and checks the DeepSpeed config, and fills in what follows from the run's settings."""

import difflib
from pathlib import Path
from typing import Any

import ofax
from ofax.common.text import read_json_object
from ofax.errors import OfaxError
from trainer.settings.config import TrainConfig

_SET_BY_FLAGS = {
    "train_batch_size": "--batch-size",
    "train_micro_batch_size_per_gpu": "--micro-batch-size",
    "gradient_accumulation_steps": "--batch-size and --micro-batch-size",
    "optimizer": "--lr and --weight-decay",
    "scheduler": "--warmup-steps and --max-steps",
    "fp16": "--precision",
    "bf16": "--precision",
    "torch_autocast": "--precision",
}

# DeepSpeed ignores a top-level key that it does not know, so a misspelt one would do nothing.
_PASSED_ON = (
    "comms_logger",
    "communication_data_type",
    "csv_monitor",
    "dump_state",
    "flops_profiler",
    "gradient_clipping",
    "gradient_predivide_factor",
    "memory_breakdown",
    "prescale_gradients",
    "steps_per_print",
    "tensorboard",
    "timers",
    "wall_clock_breakdown",
    "zero_optimization",
)


def default_path() -> Path:
    """A wheel has the file inside the package; in a checkout it is at the top, for editing."""
    package = Path(ofax.__file__).parent
    return next(
        p for p in (package / "ds_config.json", package.parent / "ds_config.json") if p.exists()
    )


def _read(path: Path) -> dict[str, Any]:
    values = read_json_object(path)
    for key, value in values.items():
        if key in _SET_BY_FLAGS and value != "auto":
            raise OfaxError(f"{path} sets {key}. Remove it, and use {_SET_BY_FLAGS[key]}.")
        if key not in (*_PASSED_ON, *_SET_BY_FLAGS):
            close = difflib.get_close_matches(key, _PASSED_ON, 1)
            remedy = f"Did you mean {close[0]}?" if close else f"Use {', '.join(_PASSED_ON)}."
            raise OfaxError(f"{path} has the key {key!r}, which ofax does not take. {remedy}")
    clipping = values.setdefault("gradient_clipping", 1.0)
    zero = values.get("zero_optimization", {})
    if not isinstance(clipping, int | float) or clipping < 0:
        raise OfaxError(f"{path}: gradient_clipping must be a number; 0 turns it off.")
    if not isinstance(zero, dict) or zero.get("stage", "auto") not in ("auto", 0, 1, 2, 3):
        raise OfaxError(f'{path}: the stage in zero_optimization must be 0, 1, 2, 3 or "auto".')
    return values


def stated_stage(config: TrainConfig) -> int | None:
    """The ZeRO stage that the flag or the file asks for, if either does."""
    zero = _read(config.deepspeed_config or default_path()).get("zero_optimization", {})
    stage = zero.get("stage", "auto") if config.zero_stage is None else config.zero_stage
    return None if stage == "auto" else stage


def deepspeed_config(config: TrainConfig, ranks: int) -> dict[str, Any]:
    values = _read(config.deepspeed_config or default_path())
    zero = dict(values.get("zero_optimization", {}))
    if config.offload_optimizer:
        zero.setdefault("offload_optimizer", {"device": "cpu"})
    offloads = "offload_optimizer" in zero
    if (stage := stated_stage(config)) is None:
        stage = 1 if ranks > 1 or offloads else 0  # Stage 2 reduces after every micro-batch.
    if offloads and stage == 0:
        raise OfaxError("Offloading the optimizer needs --zero-stage 1, 2 or 3.")
    micro_size = config.micro_size(ranks)
    return {
        "timers": {"throughput": {"enabled": False}},  # It waits for the device twice a pass.
        **{key: value for key, value in values.items() if key in _PASSED_ON},
        "train_batch_size": config.batch_size,
        "train_micro_batch_size_per_gpu": micro_size,
        "gradient_accumulation_steps": config.batch_size // ranks // micro_size,
        "zero_optimization": {**zero, "stage": stage},
        "zero_force_ds_cpu_optimizer": False,
    }
