"""The frozen weights, of which a run's checkpoints may share one copy through hard links.

Damage to that copy is damage to every checkpoint, so it is mended: by a running job from its
memory, and on a resume from the start model.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from ofax.common.console import log
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.loading import load_model
from ofax.models.tensors import write_tensors
from ofax.models.vlm.weights import whole
from trainer.run.folder import RunFolder
from trainer.settings.config import TrainConfig


def frozen_tensors(
    model: Backbone, gather: Callable[[Tensor], Tensor]
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in model.untrained().items():
        yield name, gather(whole(tensor))


def rebuild_frozen(config: TrainConfig, run: RunFolder, device: torch.device, path: Path) -> None:
    """Writes the file as the run first did. The caller checks it against the saved checksum."""
    if not config.pretrained:
        return
    try:
        with torch.random.fork_rng([]):
            model = load_model(config)
            model.prepare_training(config)
    except OfaxError as error:
        log.warning(f"The frozen weights cannot be restored from {config.model}: {error}")
        return
    model.hold_for_training(config, run.choices()["precision"], device)
    write_tensors(path, frozen_tensors(model, Tensor.detach), len(model.untrained()), {})
