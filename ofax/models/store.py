"""Model folders: config.json, model.safetensors and the tokenizer. They load offline, without
DeepSpeed, and run no code.
"""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ofax.common.files import atomic_folder, check_version, write_json
from ofax.common.text import read_json_object
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.tensors import WEIGHTS, read_notes, tensor_bytes, write_tensors

FORMAT_VERSION = 1
CONFIG = "config.json"


def save_model(
    model: Backbone,
    folder: Path,
    notes: Mapping[str, Any],
    tensors: Iterable[tuple[str, Tensor]] | None = None,
) -> None:
    """Writes a model folder, or replaces the weights of one that this same model wrote.

    `notes` (the step, the scores) live in the weights' header, so one rename changes both.
    """
    tensors = model.tensors(Tensor.detach) if tensors is None else tensors
    count = len(model.state_dict())
    own: dict[str, Any] = {
        "task": ",".join(model.trained_tasks),
        "max_new_tokens": model.max_new_tokens,
    }
    own["temperatures"] = dict(model.temperatures)
    notes = {**{name: value for name, value in own.items() if value}, **notes}
    if (folder / WEIGHTS).exists():
        for scrap in folder.glob(".*.partial"):  # What a killed export left.
            scrap.unlink()
        write_tensors(folder / WEIGHTS, tensors, count, notes)
        return
    with atomic_folder(folder) as partial:
        save_setup(model, partial)
        write_tensors(partial / WEIGHTS, tensors, count, notes)


def save_setup(model: Backbone, folder: Path) -> None:
    """All of a model folder but the weights."""
    folder.mkdir(exist_ok=True)
    marker = {
        "format_version": FORMAT_VERSION,
        "backbone": model.kind,
        "pretrained": model.pretrained,
    }
    if model.processor.instruction is not None:
        marker["instruction"] = model.processor.instruction
    write_json(folder / CONFIG, {**model.save_setup(folder), "ofax": marker})


def backbone_of(folder: Path) -> str | None:
    """Which backbone wrote a folder, or None if ofax did not write it."""
    if not (folder / CONFIG).is_file():
        raise OfaxError(
            f"{folder} is not a model folder: it has no {CONFIG}. A run's model is in RUN/model."
        )
    marker = read_json_object(folder / CONFIG).get("ofax")
    if not isinstance(marker, dict):
        return None
    check_version(marker.get("format_version"), FORMAT_VERSION, folder / CONFIG)
    return str(marker.get("backbone"))


def is_pretrained(folder: Path) -> bool:
    """Whether the weights of a folder that ofax wrote go back to published ones.

    A folder without that mark may still show it, by its size or by the run that it lies in.
    """
    config, run = read_json_object(folder / CONFIG), folder.parent
    settings = read_json_object(run / CONFIG) if (run / "run.json").is_file() else {}
    random_start = config.get("size") == "nano" or settings.get("from_scratch")
    return bool(config["ofax"].get("pretrained", not random_start))


def model_notes(folder: Path) -> dict[str, Any]:
    """What was recorded about the weights when they were saved; empty if there are none yet."""
    return read_notes(folder / WEIGHTS) if (folder / WEIGHTS).exists() else {}


def model_digest(model: Backbone) -> str:
    """Tells apart any two models that could say different things, wherever they came from."""
    digest = hashlib.sha256(model.processor.describe().encode())
    if model.processor.instruction is not None:
        digest.update(f"instruction: {model.processor.instruction}".encode())
    for name, tensor in sorted(model.tensors(Tensor.detach), key=lambda pair: pair[0]):
        digest.update(name.encode())
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()
