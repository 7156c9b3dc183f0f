"""What a checkpoint is, and finding the newest whole one.

    checkpoints/step-N/*.pt                 DeepSpeed's trained weights and optimizer state
    checkpoints/step-N/frozen.safetensors   the weights that do not train, and the buffers
    checkpoints/step-N/setup/               a model folder without weights; may be absent
    checkpoints/step-N/state.json           the step, and every other file's size and checksum

The step is all the state that data order, learning rate and dropout need: each is a pure
function of it. A checkpoint gets its name only when it is whole, and older ones go only then.
"""

import dataclasses
import shutil
import zlib
from collections import ChainMap
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from ofax.common.config import Config
from ofax.common.console import log
from ofax.common.files import check_version, write_json
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from trainer.distributed.ranks import Ranks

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
        values = read_stored_object(folder / STATE)
    except OfaxError:
        return None
    if isinstance(values.get("format_version"), int):
        check_version(values["format_version"], FORMAT_VERSION, folder)
    try:
        return State.parse(values, STATE)
    except OfaxError:
        return None
