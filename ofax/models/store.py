"""Model folders: config.json, model.safetensors and the tokenizer. They load offline, without
DeepSpeed, and run no code.
"""

import dataclasses
import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from ofax.common.files import atomic_folder, check_version, is_run, sha256, write_json
from ofax.common.privacy import shareable_name
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.models.base import Adapter, Backbone
from ofax.models.card import write_card
from ofax.models.tensors import WEIGHTS, read_notes, read_tensors, tensor_bytes, write_tensors
from ofax.models.traits import MAX_NEW_TOKENS, Traits, lessons_from
from ofax.records import Inputs
from ofax.replies import ANSWER_FIRST, REASON_FIRST, get_format
from ofax.tasks import task_names
from ofax.verdict import cautions, validated_guesses

FORMAT_VERSION = 4
_FIRST_VERSION = {"answer-first": 1, "reason-first": 2}
_WITH_ANY_REPLY_FORMAT = 3
"""A model is written in the first version that can hold its reply format, and its boxes."""
CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_ADAPTERS = "lora"
_NEWER = f"{_ADAPTERS}/newer.json"
_NOTES = "notes.json"
"""Only in a folder without weights, whose header would otherwise hold them."""


def save_model(
    model: Backbone,
    folder: Path,
    notes: Mapping[str, Any],
    tensors: Iterable[tuple[str, Tensor]] | None = None,
    adapter: Adapter | None = None,
) -> None:
    """Writes a model folder, or replaces the weights of one that this same model wrote.

    `notes` (the step, the scores, which adapter) live in the weights' header, so one rename
    changes them all.
    """
    tensors = model.tensors(Tensor.detach) if tensors is None else tensors
    notes = {**own_notes(model), **notes}
    if adapter:
        notes["adapter"] = f"{_ADAPTERS}/step-{notes.get('step', 0)}.safetensors"
    with ExitStack() as stack:
        if not (folder / WEIGHTS).exists():
            folder = stack.enter_context(atomic_folder(folder))
            save_setup(model, folder)
        for scrap in folder.glob("**/.*.partial"):  # What a killed export left.
            scrap.unlink()
        if adapter:
            own = adapter.tensors
            write_tensors(folder / notes["adapter"], own.items(), len(own), adapter.config)
        write_tensors(folder / WEIGHTS, tensors, len(model.state_dict()), notes)
        (folder / _NEWER).unlink(missing_ok=True)
        for earlier in folder.glob(f"{_ADAPTERS}/*"):
            if earlier != folder / notes.get("adapter", ""):
                earlier.unlink()
        write_card(folder, model, notes)


def can_take_adapter(folder: Path, step: int) -> bool:
    """Whether its weights have the adapters of another step merged into them."""
    merged = read_notes(folder / WEIGHTS) if (folder / WEIGHTS).exists() else {}
    return "adapter" in merged and merged.get("step") != step


def save_newer_adapter(
    model: Backbone, folder: Path, notes: Mapping[str, Any], adapter: Adapter
) -> None:
    """In a folder that this same model wrote. Merging would write all its weights again, so that
    waits for `save_model`. Meanwhile ofax merges them whenever it opens the folder.
    """
    name = f"{_ADAPTERS}/step-{notes['step']}.safetensors"
    write_tensors(folder / name, adapter.tensors.items(), len(adapter.tensors), adapter.config)
    write_json(folder / _NEWER, {**own_notes(model), **notes, "adapter": name})
    kept = (folder / name, folder / _NEWER, folder / read_notes(folder / WEIGHTS)["adapter"])
    for earlier in set(folder.glob(f"{_ADAPTERS}/*")).difference(kept):
        earlier.unlink()


def newer_notes(folder: Path) -> dict[str, Any] | None:
    """Of adapters that are yet to be merged into the weights, if there are any."""
    if not (folder / _NEWER).exists():
        return None
    notes = read_stored_object(folder / _NEWER)
    return None if notes["adapter"] == read_notes(folder / WEIGHTS).get("adapter") else notes


def weights_digest(folder: Path) -> str:
    newer = newer_notes(folder)
    digest = sha256(folder / WEIGHTS)
    return (
        hashlib.sha256((digest + sha256(folder / newer["adapter"])).encode()).hexdigest()
        if newer
        else digest
    )


def own_notes(model: Backbone) -> dict[str, Any]:
    traits = model.traits
    notes = {
        "task": ",".join(traits.trained_tasks),
        "max_new_tokens": traits.max_new_tokens,
        "temperatures": dict(traits.temperatures),
        "inputs": dataclasses.asdict(traits.inputs) if traits.inputs != Inputs() else None,
        "lineage": list(traits.lineage),
        "base": traits.lineage[-1] if traits.lineage else None,
        "bare_tasks": list(traits.bare_tasks),
        "pointing_tasks": list(traits.pointing_tasks),
        "decoding": dict(traits.decoding),
        "lessons": traits.lessons_as_json(),
    }
    return {name: value for name, value in notes.items() if value}


def read_traits(folder: Path) -> Traits:
    """The reverse of `own_notes` and `save_setup`."""
    notes = model_notes(folder)
    marker = read_stored_object(folder / CONFIG)["ofax"]
    origin = notes.get("base") or notes.get("converted_from")
    unnamed = REASON_FIRST if marker.get("reason_first") else ANSWER_FIRST
    return Traits(
        trained_tasks=task_names(notes["task"]) if notes.get("task") else (),
        inputs=Inputs(**notes.get("inputs", {})),
        instruction=marker.get("instruction"),
        reply_format=get_format(marker.get("reply_format", unnamed.name)),
        max_new_tokens=notes.get("max_new_tokens", MAX_NEW_TOKENS),
        temperatures=notes.get("temperatures", {}),
        lineage=tuple(map(shareable_name, notes.get("lineage") or filter(None, [origin]))),
        bare_tasks=tuple(notes.get("bare_tasks", ())),
        box_form=marker.get("box_form"),
        pointing_tasks=tuple(notes.get("pointing_tasks", ())),
        decoding=notes.get("decoding", {}),
        lessons=lessons_from(notes),
        looks=(notes.get("validation") or {}).get("looks", 1),
        cautions=cautions(validated_guesses(notes)),
    )


def save_weightless(model: Backbone, folder: Path) -> None:
    """All that `load_setup` needs to build the same model again, with other weights."""
    save_setup(model, folder)
    write_json(folder / _NOTES, own_notes(model))


def save_setup(model: Backbone, folder: Path, dtype: str = "float32") -> None:
    """All of a model folder but the weights, which are to be of that type."""
    folder.mkdir(exist_ok=True)
    reply_format = model.traits.reply_format
    marker = {
        "format_version": _FIRST_VERSION.get(reply_format.name, _WITH_ANY_REPLY_FORMAT),
        "backbone": model.kind,
        "pretrained": model.pretrained,
        "instruction": model.traits.instruction,
        "reason_first": not reply_format.answer_leads,
        "reply_format": reply_format.name,
    }
    if model.traits.box_form:
        marker |= {"format_version": FORMAT_VERSION, "box_form": model.traits.box_form}
    write_json(folder / CONFIG, {**_with_dtype(model.save_setup(folder), dtype), "ofax": marker})


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers notes the type of a model and of each of its parts."""
    parts = {k: _with_dtype(v, dtype) for k, v in config.items() if isinstance(v, dict)}
    return {**config, **parts, **({"dtype": dtype} if {"dtype", "model_type"} & {*config} else {})}


def read_adapter(folder: Path, notes: Mapping[str, Any] | None = None) -> Adapter | None:
    """The folder's LoRA adapters, if it kept them, or those that other `notes` name."""
    if (name := (notes or model_notes(folder)).get("adapter")) is None:
        return None
    path = folder / _ADAPTERS / Path(name).name
    return Adapter(read_notes(path), read_tensors(path))


def backbone_of(folder: Path) -> str | None:
    """Which backbone wrote a folder, or None if ofax did not write it."""
    if not (folder / CONFIG).is_file():
        if (folder / ADAPTER_CONFIG).is_file():
            raise OfaxError(
                f"{folder} is a PEFT adapter, and ofax opens whole models. Give the run that it "
                "came from, or an export without --adapter, or merge it into its base with peft."
            )
        raise OfaxError(
            f"{folder} is not a model folder: it has no {CONFIG}. A run's model is in RUN/model."
        )
    marker = read_stored_object(folder / CONFIG).get("ofax")
    if not isinstance(marker, dict):
        return None
    check_version(marker.get("format_version"), FORMAT_VERSION, folder / CONFIG)
    return str(marker.get("backbone"))


def is_pretrained(folder: Path) -> bool:
    """Whether the weights of a folder that ofax wrote go back to published ones.

    A folder without that mark may still show it, by its size or by the run that it lies in.
    """
    config, run = read_stored_object(folder / CONFIG), folder.parent
    settings = read_stored_object(run / CONFIG) if is_run(run) else {}
    random_start = config.get("size") == "nano" or settings.get("from_scratch")
    return bool(config["ofax"].get("pretrained", not random_start))


def model_notes(folder: Path) -> dict[str, Any]:
    """What was recorded about the weights when they were saved; empty if there are none yet."""
    if (folder / WEIGHTS).exists():
        return newer_notes(folder) or read_notes(folder / WEIGHTS)
    return read_stored_object(folder / _NOTES) if (folder / _NOTES).exists() else {}


def model_digest(model: Backbone) -> str:
    """Tells apart any two models that could say different things, wherever they came from."""
    digest = hashlib.sha256(model.processor.describe().encode())
    if model.traits.instruction is not None:
        digest.update(f"instruction: {model.traits.instruction}".encode())
    if model.traits.reply_format is not ANSWER_FIRST:
        digest.update(model.traits.reply_format.name.replace("-", " ").encode())
    if model.traits.told_to_point:
        digest.update(b"told to point")
    for name, tensor in model.tensors(Tensor.detach):
        digest.update(name.encode())
        digest.update(tensor_bytes(tensor))
    return digest.hexdigest()
