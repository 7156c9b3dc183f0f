"""Puts a checkpoint's weights and optimizer state back, without running any code from it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.serialization import config as serialization

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.tensors import check_tensors, read_tensors
from trainer.checkpoints.files import FROZEN, Checkpoint, clear_scraps
from trainer.engine import Engine


def restore_untrained(model: Backbone, checkpoint: Checkpoint) -> None:
    """Call before the engine is built, while the weights are whole."""
    path, untrained = checkpoint.folder / FROZEN, model.untrained()
    tensors = read_tensors(path)
    check_tensors(tensors, untrained, path)
    for name, tensor in untrained.items():
        if tensor.dtype == tensors[name].dtype:
            tensor.copy_(tensors[name])
        else:  # It stays as small as the run held it.
            tensor.data = tensors[name]


def restore_trained(model: Backbone, checkpoint: Checkpoint) -> None:
    """For work that comes before the engine. Under ZeRO-3 no file has the whole weights."""
    with _weights_only(checkpoint.folder):
        saved = torch.load(checkpoint.folder / "mp_rank_00_model_states.pt", "cpu")["module"]
    model.load_state_dict({k.removeprefix("model."): v for k, v in saved.items()}, strict=False)


def needs_conversion(checkpoint: Checkpoint, ranks: int, stage: int) -> bool:
    """Whether the optimizer's state must be divided anew, through a universal checkpoint."""
    saved = checkpoint.state
    if saved.zero_stage != stage and {saved.zero_stage, stage} != {1, 2}:
        raise OfaxError(
            f"{checkpoint.folder} was saved under ZeRO stage {saved.zero_stage}, and DeepSpeed can "
            f"move a run only between stages 1 and 2. Resume with --zero-stage {saved.zero_stage}."
        )
    return stage > 0 and (saved.ranks, saved.zero_stage) != (ranks, stage)


def restore(engine: Engine, checkpoint: Checkpoint) -> None:
    ranks, folder = engine.ranks, checkpoint.folder
    with _weights_only(folder), redirect_stdout(sys.stderr):
        if needs_conversion(checkpoint, ranks.count, engine.stage):
            log.info(f"Dividing {folder} anew: it was saved by {checkpoint.state.ranks} rank(s).")
            folder = ranks.on_first(lambda: _to_universal(checkpoint.folder))
        loaded, _ = engine.deepspeed.load_checkpoint(
            folder.parent, folder.name, load_module_strict=False
        )
    if loaded is None:
        raise OfaxError(f"Rank {ranks.rank} cannot see {folder}. All machines must share --out.")
    # A universal checkpoint gives all of ZeRO-3's sub-groups one step counter, which each of them
    # would then advance.
    for state in engine.optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].clone()
    if engine.loss_scale and checkpoint.state.loss_scale:
        vars(engine.loss_scale).update(checkpoint.state.loss_scale)


def _to_universal(folder: Path) -> Path:
    from deepspeed.checkpoint import ds_to_universal

    clear_scraps(folder.parent)  # The next save clears this copy away in the same way.
    target = folder.parent / ".converted" / "universal"
    options = SimpleNamespace(
        input_folder=str(folder),
        output_folder=str(target),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=True,
        inject_missing_state=True,
    )
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        ds_to_universal.main(options)
    return target


@contextmanager
def _weights_only(folder: Path) -> Iterator[None]:
    """DeepSpeed asks torch to unpickle anything. This overrules it, and has files mapped."""
    from deepspeed.runtime.fp16.loss_scaler import LossScaler
    from deepspeed.runtime.zero.config import ZeroStageEnum
    from deepspeed.utils.tensor_fragment import fragment_address

    harmless: list[Any] = [LossScaler, ZeroStageEnum, fragment_address]
    names = ("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    before = {name: os.environ.pop(name, None) for name in names}
    os.environ[names[0]] = "1"
    try:
        mapped = serialization.patch("load.mmap", True)  # type: ignore[attr-defined]
        with torch.serialization.safe_globals(harmless), mapped:
            yield
    except UnpicklingError as error:
        raise OfaxError(f"{folder} holds more than weights, so it is refused: {error}") from None
    finally:
        del os.environ[names[0]]
        os.environ.update({name: value for name, value in before.items() if value is not None})
