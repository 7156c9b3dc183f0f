"""A transformers model as a backbone. Its folder also opens in plain transformers."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ofax.common.cache import DiskCache
from ofax.common.console import log
from ofax.common.hardware import DTYPES
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError, abridge, first_line
from ofax.models.base import Adapter, Backbone, Base, Batch, Gather, Picture, pad, target_places
from ofax.models.card import sample_row
from ofax.models.decoding import Output, Search
from ofax.models.options import Caching, ModelOptions
from ofax.models.store import newer_notes, read_adapter
from ofax.models.tensors import WEIGHTS, read_notes
from ofax.models.vlm import packing, weights
from ofax.models.vlm.aiming import aim
from ofax.models.vlm.attention import OURS, use_our_attention
from ofax.models.vlm.generate import PromptsRead, but_last, generate, read_prompts
from ofax.models.vlm.instructing import as_trained, own_template
from ofax.models.vlm.kv_cache import new_cache
from ofax.models.vlm.processor import (
    ChatProcessor,
    check_tokenizer,
    join_pictures,
    limit_pixels,
    limit_tiles,
)
from ofax.models.vlm.publishing import (
    note_conversions,
    under_published_names,
    write_generation_config,
)
from ofax.models.vlm.recompute import recomputing_gates
from ofax.models.vlm.usage import plain_usage
from ofax.models.vlm.vision import FrozenTower, pixel_inputs, takes_features
from ofax.records import Example, Prompt
from ofax.tasks import get_task


class NeedsOwnCode(OfaxError):
    """The model opens only with --trust-remote-code."""


class PretrainedVlm(Backbone):
    kind = "transformers"
    processor: ChatProcessor

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__()
        self.network = network
        ends = network.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), processor.tokenizer.eos_token_id]
        positions = getattr(network.config.get_text_config(), "max_position_embeddings", None)
        ends = [end for end in ends if end is not None]
        self.processor = ChatProcessor(
            processor, ends, positions, getattr(network.config, "image_token_id", None)
        )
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

    @classmethod
    def from_folder(cls, folder: Path, options: ModelOptions) -> Self:
        import transformers

        quantized = "quantization_config" in read_stored_object(folder / "config.json")
        if quantized:
            weights.import_bitsandbytes()
        with _opening(options.model):
            network, report = transformers.AutoModelForImageTextToText.from_pretrained(
                folder,
                dtype="auto",  # As stored, until it is known which weights need fp32.
                output_loading_info=True,
                trust_remote_code=options.trust_remote_code,
            )
            if quantized:
                network.dequantize()
        if quantized and not options.quantize:
            log.info(
                f"{options.model} is stored quantized, and is opened at full width. To train it "
                "in 4 bits, give --lora and --quantize 4bit."
            )
        weights.note_untied_head(network)
        note_conversions(network)
        problems = [f"missing: {name}" for name in sorted(report["missing_keys"])]
        problems += [f"unknown: {name}" for name in sorted(report["unexpected_keys"])]
        if problems:
            raise OfaxError(f"The tensors in {folder} do not fit its config:{abridge(problems)}")
        if newer_notes(folder):
            merged = read_adapter(folder, read_notes(folder / WEIGHTS))
            weights.exchange_merged(network, merged, read_adapter(folder))
        return cls._with_processor(network, folder, options)

    @classmethod
    def from_setup(cls, folder: Path, options: ModelOptions) -> Self:
        import transformers
        from transformers.initialization import no_init_weights

        trust = {"trust_remote_code": options.trust_remote_code}
        with _opening(str(folder)):
            config = transformers.AutoConfig.from_pretrained(folder, **trust)
            with no_init_weights():  # Untouched, they take no memory.
                network = transformers.AutoModelForImageTextToText.from_config(
                    config, dtype=torch.float32, **trust
                )
            network.tie_weights()
            if (folder / "generation_config.json").exists():
                network.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        return cls._with_processor(network, folder, options)

    @classmethod
    def _with_processor(cls, network: Any, folder: Path, options: ModelOptions) -> Self:
        import transformers

        name = options.model
        with _opening(name):
            processor = transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=options.trust_remote_code
            )
        if not getattr(processor, "chat_template", None):
            raise OfaxError(f"{name} has no chat template. Use its instruction-tuned version.")
        if network.get_encoder(modality="image") is network:
            raise OfaxError(f"transformers finds no vision tower in {name}. Use another model.")
        processor.chat_template = own_template(processor.chat_template)
        check_tokenizer(processor.tokenizer, network.get_input_embeddings().num_embeddings, folder)
        if options.image_tiles or not hasattr(network.config, "ofax"):  # Ours keep their own.
            tiles = options.image_tiles or 1
            limit_tiles(processor.image_processor, tiles, asked=tiles > 1)
        if options.max_pixels:
            limit_pixels(processor.image_processor, options.max_pixels)
        return cls(network, processor)

    def save_setup(self, folder: Path) -> dict[str, Any]:
        saved = copy.copy(self.processor.processor)
        traits = self.traits
        tasks = traits.trained_tasks or (() if traits.instruction is None else ("any",))
        prompts = (get_task(task).prompt(sample_row(traits, task)) for task in tasks)
        instructions = list(map(self.processor.instruction_for, prompts))
        closing = self.processor.template.closing
        saved.chat_template = as_trained(saved.chat_template, instructions, self._known(), closing)
        saved.save_pretrained(folder)
        limits = traits.max_new_tokens, traits.decoding.get("beams", 1)
        write_generation_config(folder, self.network, self.processor.end_tokens, *limits)
        return json.loads(self.network.config.to_json_string())

    def _known(self) -> dict[str, str]:
        """The whole text of each fixed question."""
        known = {}
        for task, lesson in self.traits.lessons.items():
            for usual in lesson.questions:
                asked = usual.applied_to(Example("", task, usual.question))
                known[usual.question] = self.processor.question(
                    get_task(task).prompt(asked), (1, 1)
                )
        return known

    def prepare_training(self, options: ModelOptions) -> None:
        if options.dropout is not None:
            for module in self.network.modules():
                if isinstance(module, nn.Dropout):
                    module.p = options.dropout
                for name in ("dropout", "attention_dropout"):
                    if isinstance(getattr(module, name, None), float):
                        setattr(module, name, options.dropout)
        self._tower_trains = bool(options.train_vision)
        weights.choose_trained(self.network, options)
        if options.activation_checkpointing:
            self.network.activation_checkpointing_enable({"use_reentrant": False})
            self.network.disable_input_require_grads()  # Only the reentrant kind needs them.
        if any(weight.requires_grad for weight in weights.image_parameters(self.network)):
            self._frozen_tower = None
        self.train()

    def hold_for_training(
        self, options: ModelOptions, precision: str, device: torch.device
    ) -> None:
        frozen = torch.float32 if options.frozen_fp32 else DTYPES[precision]
        weights.hold_for_training(self.network, frozen)
        if options.quantize:
            weights.quantize(self.network, DTYPES[precision], device)

    def hold_for_inference(self, precision: str) -> None:
        weights.hold_for_inference(self.network, DTYPES[precision])

    def cache_features(
        self, caching: Caching, precision: str, device: torch.device
    ) -> DiskCache | None:
        if self._frozen_tower is None or caching.cache_dir is None:
            return None
        identity = self._frozen_tower.identity(precision, device)
        cache = DiskCache(caching.cache_dir, caching.cache_gb, "features", identity)
        self._frozen_tower.keep_in(cache)
        return cache

    def encoding_so_far(self) -> tuple[int, float]:
        return self._frozen_tower.cached if self._frozen_tower else (0, 0.0)

    def aim_adapters(self, batches: Sequence[Batch]) -> None:
        with self.inference():
            aim(weights.adapted_layers(self.network).values(), lambda: list(map(self, batches)))

    def tower_parameters(self) -> list[nn.Parameter]:
        return weights.image_parameters(self.network) if self._frozen_tower else []

    def keep_tower_whole(self, device: torch.device) -> None:
        if self._frozen_tower:
            self._frozen_tower.separate(device)

    def set_compiled(self, on: bool, backend: Any = "inductor") -> None:
        for layer in self.network.get_decoder().layers:
            layer._compiled_call_impl = None
            if on:
                layer.compile(backend=backend, dynamic=True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tower.train(mode and self._tower_trains)
        if self._frozen_tower:  # The connector's dropout would otherwise be cached.
            for part in self.network.base_model.children():
                if self.network.get_decoder() not in part.modules():
                    part.eval()
        return self

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each once, without the scales that quantized ones bring along."""
        parameters = dict(self.named_parameters())
        for name, tensor in self.distinct_tensors().items():
            if ".weight." not in name:
                yield name, parameters.get(name, tensor)

    def untrained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self._weights() if not tensor.requires_grad}

    def tensors(self, gather: Gather) -> Iterator[tuple[str, Tensor]]:
        """In fp32 under transformers' own names, with adapters merged into what they adapt."""
        for prefixed, held in sorted(self._weights(), key=lambda pair: _merged(pair[0])):
            name = prefixed.removeprefix("network.")
            if ".lora_" in name:
                continue
            tensor = gather(weights.whole(held))
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            if name.endswith(".base_layer.weight"):
                layer = self.network.get_submodule(name.removesuffix(".base_layer.weight"))
                up, down = (gather(p[weights.ADAPTER].weight) for p in (layer.lora_B, layer.lora_A))
                tensor = tensor + layer.scaling[weights.ADAPTER] * up @ down
            yield _merged(name), tensor

    def published(self, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return under_published_names(self.network, tensors)

    def adapter(self, gather: Gather) -> Adapter | None:
        return weights.adapter_of(self.network, gather)

    def with_adapter(self, gather: Gather, adapter: Adapter) -> Gather:
        named = self.network.named_parameters()
        stored = {
            id(weight): adapter.tensors.get(weights.peft_name(name)) for name, weight in named
        }

        def gather_or_take(weight: Tensor) -> Tensor:
            own = stored.get(id(weight))
            return gather(weight) if own is None else own.to(weight.device)

        return gather_or_take

    def plain_usage(self, prompt: Prompt, base: Base | None) -> str:
        return plain_usage(self.network, self.processor, prompt, base, self.traits.max_new_tokens)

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
        if self._frozen_tower is None and not self.traits.inputs.fewest_pictures:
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


@contextmanager
def _opening(name: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise NeedsOwnCode(
                f"{name} needs to run Python code from its repository. Read that code, and "
                "if you trust it, pass --trust-remote-code."
            ) from None
        reason = first_line(error)
        raise OfaxError(f"Cannot open {name} as an image-text-to-text model: {reason}") from None


def _merged(name: str) -> str:
    return name.replace(".base_layer.", ".")


def _group(batch: Batch, group: str) -> dict[str, Any]:
    named = ((*name.partition("."), value) for name, value in batch.inputs.items())
    return {name: value for own, _, name, value in named if own == group}
