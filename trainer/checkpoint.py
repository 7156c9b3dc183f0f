"""What a checkpoint is, finding the newest whole one, and resuming from it.

    checkpoints/step-N/*.pt                 DeepSpeed's trained weights and optimizer state
    checkpoints/step-N/frozen.safetensors   the weights that do not train, and the buffers
    checkpoints/step-N/setup/               a model folder without weights; may be absent
    checkpoints/step-N/state.json           the step, and every other file's size and checksum

The step is all the state that data order, learning rate and dropout need: each is a pure
function of it. A checkpoint gets its name only when it is whole, and older ones go only then.
"""

import dataclasses
import os
import shutil
import sys
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path
from pickle import UnpicklingError
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.serialization import config as serialization

from ofax.common.config import Config
from ofax.common.console import log
from ofax.common.files import check_version, write_json
from ofax.common.text import read_json_object
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.tensors import check_tensors, read_tensors
from trainer.distributed.ranks import Ranks
from trainer.engine import Engine

FORMAT_VERSION = 1
FROZEN, SETUP, STATE = "frozen.safetensors", "setup", "state.json"
MENDING = ".mending"
"""Beside the checkpoints, while their frozen weights are written anew."""


class State(Config):
    format_version: int = FORMAT_VERSION
    step: int
    ranks: int
    zero_stage: int
    loss_scale: dict[str, Any] | None
    files: dict[str, tuple[int, int]]
    """Each file's size and CRC-32."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    folder: Path
    state: State


def newest_first(root: Path) -> list[Path]:
    folders = [path for path in root.glob("step-*") if path.name[5:].isdigit()]
    return sorted(folders, key=lambda path: -int(path.name[5:]))


def measure(folder: Path, names: Iterable[str]) -> dict[str, tuple[int, int]]:
    """The size and CRC-32 of those files that exist."""
    found = {}
    for name in names:
        if (folder / name).is_file():
            value = 0
            with (folder / name).open("rb") as file:
                while block := file.read(16 << 20):
                    value = zlib.crc32(block, value)
                found[name] = (file.tell(), value)
    return found


def clear_scraps(root: Path) -> None:
    root.mkdir(parents=True, exist_ok=True)
    for path in root.glob(".*"):
        shutil.rmtree(path, ignore_errors=True)


def find(root: Path, ranks: Ranks, rebuild_frozen: Callable[[Path], None]) -> Checkpoint | None:
    """The newest whole checkpoint. Damaged newer ones are set aside, with a warning."""
    folders = ranks.on_first(lambda: newest_first(root))
    damaged: list[Path] = []
    for folder in folders:
        state = ranks.on_first(partial(_read_state, folder))
        wrong = _damaged_files(folder, state, ranks) if state else [STATE]
        if state and wrong == [FROZEN]:
            checkpoint = Checkpoint(folder, state)
            if ranks.on_first(partial(_restore_frozen, checkpoint, rebuild_frozen)):
                wrong = []
        if state and not wrong:
            ranks.on_first(lambda: [path.rename(_free_name(path)) for path in damaged])
            return Checkpoint(folder, state)
        log.warning(
            f"{folder} is damaged ({wrong[0]} is cut, altered or gone); trying an older one."
        )
        damaged.append(folder)
    if folders:
        raise OfaxError(
            f"Every checkpoint in {root} is damaged. Restore one, or choose another --out."
        )
    return None


def _damaged_files(folder: Path, state: State, ranks: Ranks) -> list[str]:
    """Each rank reads its share."""
    mine = sorted(state.files)[ranks.rank :: ranks.count]
    found = dict(ChainMap(*ranks.gather(measure(folder, mine))))
    return [name for name, saved in state.files.items() if found.get(name) != saved]


def _restore_frozen(checkpoint: Checkpoint, rebuild: Callable[[Path], None]) -> bool:
    """Says whether the start model still gives the very file that was saved."""
    root = checkpoint.folder.parent
    saved = checkpoint.state.files[FROZEN]
    try:
        rebuild(root / MENDING / FROZEN)
        if measure(root / MENDING, [FROZEN]).get(FROZEN) != saved:
            return False
        replace_frozen(root, saved)
    finally:
        clear_scraps(root)
    log.warning(f"{checkpoint.folder / FROZEN} was damaged, and is restored from the start model.")
    return True


def replace_frozen(root: Path, old: tuple[int, int]) -> tuple[int, int]:
    """Puts the file in `MENDING` into each checkpoint whose frozen weights had the checksum `old`.

    Returns the new file's checksum.
    """
    source = root / MENDING / FROZEN
    new = measure(source.parent, [FROZEN])[FROZEN]
    for folder in newest_first(root):
        state = _read_state(folder)
        if state is None or state.files.get(FROZEN) != old:
            continue
        link = source.with_name(folder.name)
        try:
            link.hardlink_to(source)
        except OSError:  # Not every file system has hard links.
            shutil.copyfile(source, link)
        link.replace(folder / FROZEN)
        if new != old:
            write_json(
                folder / STATE, state.replace(files=state.files | {FROZEN: new}).model_dump()
            )
    return new


def _free_name(folder: Path) -> Path:
    name = folder.with_name(f"damaged-{folder.name}")
    shutil.rmtree(name, ignore_errors=True)
    return name


def _read_state(folder: Path) -> State | None:
    try:
        values = read_json_object(folder / STATE)
    except OfaxError:
        return None
    if isinstance(values.get("format_version"), int):
        check_version(values["format_version"], FORMAT_VERSION, folder)
    try:
        return State.parse(values, STATE)
    except OfaxError:
        return None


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
