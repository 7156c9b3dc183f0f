"""Lets the device say which micro-batch fits, by trying the run's largest rows on it.

A rank that runs out of memory inside a ZeRO collective leaves the others waiting for good. So the
trial comes before the engine exists, and each rank passes or fails alone. One block of ballast
takes the room of all that the engine will hold: weights, gradients and the optimizer's state. The
pass itself is real, but its weights are views of that block, so the model need not fit whole.
"""

import torch
from torch import Tensor

from ofax.common.hardware import free_memory, is_out_of_memory, release_memory
from ofax.models.base import Backbone
from trainer.distributed.ranks import Ranks
from trainer.hardware.footprint import weights_of
from trainer.hardware.largest import Largest
from trainer.hardware.stand_ins import standing_in, training_pass
from trainer.hardware.zero import rank_memory
from trainer.settings.config import TrainConfig


class Trial:
    def __init__(
        self, model: Backbone, largest: Largest, ranks: Ranks, config: TrainConfig
    ) -> None:
        self._model = model
        self._largest = largest
        self._ranks = ranks
        self._weights = weights_of(model, config)
        self._bytes_on_device = sum(w.nbytes for w in model.parameters() if _is_quantized(w))

    def fits(self, config: TrainConfig, spare_share: float) -> bool:
        """Whether it fits on every rank, with that share of the memory to spare.

        Every rank calls it, with a config that states its stage and micro-batch.
        """
        release_memory()
        return all(self._ranks.gather(self._fits_here(config, spare_share)))

    def _fits_here(self, config: TrainConfig, spare_share: float) -> bool:
        room = free_memory(self._ranks.device) + self._bytes_on_device
        held = rank_memory(config, self._weights, self._ranks.count, on_gpu=True)
        spare = spare_share * room
        if max(held.passing, held.stepping, held.generating) + spare > room:
            return False
        try:
            self._run(config, int(held.passing + spare) - self._bytes_on_device)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _run(self, config: TrainConfig, ballast_bytes: int) -> None:
        model, device = self._model, self._ranks.device
        largest_weight = max(weight.nbytes for weight in model.parameters())
        ballast = torch.empty(max(ballast_bytes, largest_weight), dtype=torch.uint8, device=device)
        ballast[:largest_weight].zero_()

        def view_of_ballast(weight: Tensor) -> Tensor:
            if _is_quantized(weight):
                return weight
            return ballast[: weight.nbytes].view(weight.dtype).view(weight.shape)

        with standing_in(model, view_of_ballast, lambda buffer: buffer.to(device, copy=True)):
            for rows in self._largest.micro_batches(config.micro_size(self._ranks.count)):
                training_pass(model, config, model.processor.batch(rows), device)


def _is_quantized(weight: Tensor) -> bool:
    """Such a weight went to the device as it was quantized."""
    return hasattr(weight, "quant_state")
