"""Opens a run's start model, or only its outline where a checkpoint will fill that."""

from contextlib import suppress

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.loading import lasting_name, load_model, load_setup, local_folder
from ofax.models.ofa.model import Ofa
from ofax.models.store import model_notes
from trainer.checkpoints import files as checkpoint
from trainer.run.folder import RunFolder
from trainer.settings.config import TrainConfig


def open_model(
    config: TrainConfig, folder: RunFolder, saved: checkpoint.Checkpoint | None
) -> Backbone:
    """A resume takes every weight from its checkpoint, and so needs only the model's setup. The
    start model's name may by now mean another model, or none.
    """
    if saved is None:
        model = load_model(config)
        model.revise(lineage=(*model.traits.lineage, lasting_name(config.model)))
        return model
    if (saved.folder / checkpoint.SETUP).is_dir():
        model = load_setup(saved.folder / checkpoint.SETUP, config)
    else:
        model = _open_without_setup(config, folder, saved)
    if not model.traits.lineage:
        _inherit_again(model, config)
    return model


def _inherit_again(model: Backbone, config: TrainConfig) -> None:
    """For a checkpoint without notes, which must take them from the start model."""
    model.revise(lineage=(lasting_name(config.model),))
    if config.max_new_tokens is None:
        with suppress(OfaxError), local_folder(config.model) as start:
            notes = model_notes(start) if start else {}
            model.revise(max_new_tokens=notes.get("max_new_tokens", model.traits.max_new_tokens))


def _open_without_setup(
    config: TrainConfig, folder: RunFolder, saved: checkpoint.Checkpoint
) -> Backbone:
    if folder.model.is_dir():
        model = load_setup(folder.model, config)
    else:
        log.warning(f"{saved.folder} has no setup, so {config.model} must still be the same model.")
        model = load_model(config)
        if isinstance(model, Ofa):
            model.keep_tidying()
    model.pretrained = config.pretrained  # The rule by which such a run froze its embeddings.
    return model
