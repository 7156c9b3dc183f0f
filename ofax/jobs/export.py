"""A model as a folder to hand to others: whole, or as a PEFT adapter."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import torch
import yaml

from ofax.common.console import log
from ofax.common.files import atomic_folder, is_run, write_json
from ofax.common.privacy import for_sharing
from ofax.common.signatures import shows_keywords
from ofax.errors import OfaxError
from ofax.jobs import Location, as_flags, job
from ofax.jobs.settings import Exporting
from ofax.keywords import ExportingKeywords
from ofax.models.base import Adapter, Backbone
from ofax.models.card import write_card
from ofax.models.loading import lasting_name, load_model, local_folder
from ofax.models.options import ModelOptions
from ofax.models.store import (
    ADAPTER_CONFIG,
    CONFIG,
    model_notes,
    own_notes,
    read_adapter,
    save_setup,
)
from ofax.models.tensors import WEIGHTS, write_tensors
from trainer.run.folder import RunFolder
from trainer.run.registration import own_scores

_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}
_OF_THE_SAME_PROMPT = ("validation", "temperatures", "scores")


@job
@shows_keywords(Exporting)
def export(model: Location, **keywords: Unpack[ExportingKeywords]) -> Path:
    """Writes the folder `out`, with a model card."""
    settings = Exporting.parse(as_flags({"model": model, **keywords}))
    options = settings.part(ModelOptions)
    out = settings.out
    adapter = settings.adapter
    dtype = _DTYPES[settings.dtype]
    if out.is_file() or any(out.glob("*")):
        raise OfaxError(f"{out} is not empty. Choose another --out, or delete it.")
    with local_folder(options.model) as folder:
        backbone = load_model(options.replace(model=str(folder.resolve())) if folder else options)
        notes = model_notes(folder) if folder else {}
        adapters = read_adapter(folder) if folder and adapter else None
        if options.model_fields_set - {"model", "trust_remote_code"}:
            notes = {k: v for k, v in notes.items() if k not in _OF_THE_SAME_PROMPT}
        elif folder:
            notes["scores"] = _scores(folder) or notes.get("scores", {})
    if adapter and not adapters:
        raise OfaxError(
            f"{options.model} has no adapter. Only a run with --lora, and without --train-vision "
            "or --train-embeddings, keeps one. Leave out --adapter for the whole model."
        )
    notes = for_sharing(
        {"converted_from": lasting_name(options.model)} | notes | own_notes(backbone)
    )
    if backbone.traits.lessons:  # A question may look like a path, and must stay as it is.
        notes["lessons"] = backbone.traits.lessons_as_json()
    if adapter and notes["base"].startswith(("./", "models:/")):
        log.info(f"The adapter needs its base, {notes['base']}, which is on no hub. Hand on both.")
    notes.pop("adapter", None)
    with atomic_folder(out.resolve()) as partial:
        save_setup(backbone, partial, dtype)
        _write_weights(partial, backbone, adapters, notes, getattr(torch, dtype))
        write_card(partial, backbone, notes, notes.get("scores"), adapter=adapter)
    return out


def _scores(folder: Path) -> Mapping[str, Any]:
    """Those of the run that the folder lies in, or of the registered version that it came from."""
    if is_run(folder.parent):
        return own_scores(RunFolder(folder.parent))
    described = folder.parent.parent / "MLmodel"
    return yaml.safe_load(described.read_text()).get("metadata", {}) if described.is_file() else {}


def _write_weights(
    folder: Path,
    model: Backbone,
    adapter: Adapter | None,
    notes: Mapping[str, Any],
    dtype: torch.dtype,
) -> None:
    tensors = adapter.tensors.items() if adapter else model.tensors(torch.Tensor.detach)
    cast = ((name, t.to(dtype) if t.is_floating_point() else t) for name, t in tensors)
    if adapter is None:
        published = model.published(cast)
        write_tensors(folder / WEIGHTS, published.items(), len(published), notes)
        return
    (folder / CONFIG).unlink()  # Or transformers would seek a whole model here.
    config = {**adapter.config, "base_model_name_or_path": notes["base"]}
    write_json(folder / ADAPTER_CONFIG, config)
    write_tensors(folder / "adapter_model.safetensors", cast, len(adapter.tensors), notes)
