"""Runs a transformers model on a batch: for logits, or to generate."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn

from ofax.models.base import Backbone
from ofax.models.batch import Batch, Picture, pad, target_places
from ofax.models.decoding import Output, Search
from ofax.models.vlm import packing, weights
from ofax.models.vlm.attention import OURS, use_our_attention
from ofax.models.vlm.generate import PromptsRead, but_last, generate, read_prompts
from ofax.models.vlm.kv_cache import new_cache
from ofax.models.vlm.processor import (
    ChatProcessor,
    join_pictures,
)
from ofax.models.vlm.recompute import recomputing_gates
from ofax.models.vlm.vision import FrozenTower, pixel_inputs, takes_features


class VlmPasses(Backbone):
    processor: ChatProcessor

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__()
        self.network = network
        ends = network.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), processor.tokenizer.eos_token_id]
        positions = getattr(network.config.get_text_config(), "max_position_embeddings", None)
        ends = [end for end in ends if end is not None]
        image_token = getattr(network.config, "image_token_id", None)
        family = network.config.model_type
        self.processor = ChatProcessor(processor, ends, positions, image_token, family)
        use_our_attention(network)
        self._packs = (
            network.config.model_type in packing.FAMILIES
            and network.config.get_text_config()._attn_implementation == OURS
        )
        packing.unpack_for_recurrent_layers(network.get_decoder())
        self._frozen_tower = (
            FrozenTower(network, self.processor) if takes_features(network) else None
        )
        """None while the tower or the connector trains."""
        self._last_read: tuple[Batch, PromptsRead] | None = None
        self._tower_trains = True

    @property
    def tower(self) -> Any:
        return weights.tower_of(self.network)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tower.train(mode and self._tower_trains)
        if self._frozen_tower:  # The connector's dropout would otherwise be cached.
            for part in self.network.base_model.children():
                if self.network.get_decoder() not in part.modules():
                    part.eval()
        return self

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Here a picture is encoded once, however many questions it has."""
        lasting = self._frozen_tower
        if lasting is None and takes_features(self.network):
            self._frozen_tower = FrozenTower(self.network, self.processor)
        compiled = any(
            module._compiled_call_impl for module in self.network.get_decoder().modules()
        )
        try:  # Decoding's shapes never repeat, so compiling them would not pay.
            with (
                super().inference(),
                self._frozen_tower.remembering() if self._frozen_tower else nullcontext(),
                torch.compiler.set_stance("force_eager") if compiled else nullcontext(),
            ):
                yield
        finally:
            self._frozen_tower = lasting
            self.train(self.training)
            self.forget_batch()

    def forget_batch(self) -> None:
        self._last_read = None
        if self._frozen_tower:
            self._frozen_tower.forget()

    def _image(self, pictures: Sequence[Picture], device: torch.device) -> dict[str, Any]:
        pictures = [picture for picture in pictures if picture.data]
        if not pictures:
            return {}
        if self._frozen_tower is None:
            return pixel_inputs(pictures, self.processor.pixels_of(pictures), device)
        layout = join_pictures([picture.layout for picture in pictures])
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in layout.items()}
        return inputs | self._frozen_tower.inputs(pictures, device)

    def forward(self, batch: Batch) -> Tensor:
        pictures, places = batch.inputs["pictures"], batch.inputs["target_places"]
        if (
            batch.shares
            and self._packs
            and packing.is_worthwhile(batch.encoded, training=self.training)
        ):
            inputs = self._packed(batch, self.processor.token_inputs(batch.encoded, answered=True))
            return self._logits(inputs, inputs["packing"].places.flatten()[places])
        inputs = _group(batch, "answered") | self._image(pictures, places.device)
        inputs, places = self._through_the_tower(inputs, places)
        if self._frozen_tower and batch.encoded and hasattr(self.network.base_model, "rope_deltas"):
            rows = self.processor.token_inputs(batch.encoded, answered=True)
            rows["attention_mask"].fill_(1)  # A position that starts anew would call for a mask.
            inputs["position_ids"] = self._positions(batch, rows).to(
                places.device, non_blocking=True
            )
        return self._logits(inputs | {"use_cache": False}, places)

    def _positions(self, batch: Batch, rows: Mapping[str, Tensor]) -> Tensor:
        """On the host. On the device, Qwen-VL would wait for it several times in each row."""
        layout = join_pictures([each.picture.layout for each in batch.encoded if each.picture.data])
        return self._positioned({**rows, **layout})["position_ids"]

    def _packed(self, batch: Batch, rows: dict[str, Tensor], cache: Any = None) -> dict[str, Any]:
        """The network's inputs for `rows`, which are the batch's tokens on the host."""
        device = batch.targets.device
        is_real = rows["attention_mask"].bool()
        groups = packing.groups_of(batch.encoded, is_real.sum(1).tolist())
        positioned = rows | {"position_ids": self._positions(batch, rows)}
        packed = packing.Packing.of(groups, is_real)
        inputs = packing.packed_inputs(self.network, positioned, packed, device, cache)
        return inputs | self._image(
            [batch.inputs["pictures"][rows[0]] for rows, _ in groups], device
        )

    def _through_the_tower(
        self, inputs: dict[str, Any], places: Tensor
    ) -> tuple[dict[str, Any], Tensor]:
        """Under ZeRO every rank must run every module that trains. So a batch without a picture
        gets one more row, which has a picture and no targets.
        """
        if self._frozen_tower or not self.training or any("pixel" in name for name in inputs):
            return inputs, places
        filler = self.processor.filler
        ids = inputs["input_ids"]
        width = max(ids.shape[1], len(filler.source))
        added = {"input_ids": filler.source}
        if "attention_mask" in inputs:
            added["attention_mask"] = [1] * len(filler.source)
        grown = self._image([filler.picture], ids.device)
        for name, row in {**added, **filler.per_token}.items():
            blank = self.processor.padding if name == "input_ids" else 0
            grown[name] = ids.new_full((len(ids) + 1, width), blank)
            grown[name][:-1, : ids.shape[1]] = inputs.get(name, 0)
            grown[name][-1, : len(row)] = ids.new_tensor(row)
        return grown, places // ids.shape[1] * width + places % ids.shape[1]

    def _logits(self, inputs: dict[str, Any], places: Tensor) -> Tensor:
        def targets_only(_head: nn.Module, states: tuple[Tensor]) -> Tensor:
            return states[0].flatten(0, 1)[places][None]

        head = self.network.get_output_embeddings()
        with head.register_forward_pre_hook(targets_only), recomputing_gates():
            return self.network(**inputs).logits[0]

    def reply_logits(self, batch: Batch, replies: Sequence[Sequence[int]]) -> Tensor:
        tokens, device = _group(batch, "open"), batch.targets.device
        each, start = len(replies) // len(batch.rows), tokens["input_ids"].shape[1] - 1
        new = pad([reply[:-1] for reply in replies], self.processor.padding).to(device)
        whole = {}
        for name, tensor in tokens.items():
            more = new if name == "input_ids" else torch.full_like(new, name == "attention_mask")
            whole[name] = torch.cat([tensor.repeat_interleave(each, 0), more], 1)
        lengths = list(map(len, replies))
        pictures = batch.inputs["pictures"]
        if not self._can_share_prompts():
            inputs = whole | self._image([one for one in pictures for _ in range(each)], device)
            places = target_places(lengths, start + 1 + new.shape[1], [start] * len(replies))
            inputs, places = self._through_the_tower(inputs, places.to(device))
            return self._logits(self._positioned(inputs) | {"use_cache": False}, places)
        inputs = self._positioned(but_last(tokens) | self._image(pictures, device))
        cache = self.network(**inputs, use_cache=True, logits_to_keep=1).cache
        cache = PromptsRead(self.network, cache, tokens).inputs(each)["cache"]
        positions = self._positioned(whole | {"cache": cache})["position_ids"]
        inputs = {"cache": cache, "attention_mask": whole["attention_mask"], "use_cache": True}
        inputs |= {
            "input_ids": whole["input_ids"][:, start:],
            "position_ids": positions[..., start:],
        }
        return self._logits(inputs, target_places(lengths, 1 + new.shape[1]).to(device))

    def _can_share_prompts(self) -> bool:
        """No gradient passes through the cache of a layer that is recomputed, or is recurrent."""
        kinds = getattr(self.network.config.get_text_config(), "layer_types", None) or ()
        if self._frozen_tower is None and self.traits.inputs.optional_pictures:
            return False  # Such a pass may need `_through_the_tower`.
        return not (self.network.is_activation_checkpointing or "linear_attention" in kinds)

    def _positioned(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """With the positions that generating gives to rows that are padded on the left."""
        positions = self.network._prepare_position_ids_for_generation(inputs["input_ids"], inputs)
        return inputs | {"position_ids": positions}

    def generate(self, batch: Batch, search: Search) -> list[Output]:
        tokens, each = _group(batch, "open"), search.outputs(len(batch.rows)) // len(batch.rows)
        pictures, device = batch.inputs["pictures"], batch.targets.device
        if self._last_read is None or self._last_read[0] is not batch:
            self._last_read = None
            if each * search.beams == 1:  # It is seldom followed by another search.
                cache = self._read_packed(batch) if self._packs else new_cache(self.network)
                image = {} if self._packs else self._image(pictures, device)
                return generate(
                    self.network, self.processor, tokens | image | {"cache": cache}, search
                )
            if self._packs:
                read = PromptsRead(self.network, self._read_packed(batch), tokens)
            else:
                read = read_prompts(
                    self.network, self.processor, tokens, self._image(pictures, device)
                )
            self._last_read = (batch, read)
        inputs = self._last_read[1].inputs(each, search.beams)
        return generate(self.network, self.processor, inputs, search)

    def _read_packed(self, batch: Batch) -> Any:
        """The cache after all but the last token of each prompt."""
        cache = new_cache(self.network)
        rows = but_last(self.processor.token_inputs(batch.encoded, answered=False))
        inner = self.network.base_model
        inner(**self._packed(batch, rows, cache))
        if hasattr(inner, "rope_deltas"):  # Qwen-VL goes on from these.
            inner.rope_deltas = inner.rope_deltas.to(batch.targets.device, non_blocking=True)
        return cache


def _group(batch: Batch, group: str) -> dict[str, Any]:
    named = ((*name.partition("."), value) for name, value in batch.inputs.items())
    return {name: value for own, _, name, value in named if own == group}
