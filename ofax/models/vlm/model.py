"""A transformers model as a backbone: opening it, holding its weights, and saving it. Its folder
also opens in plain transformers.
"""

import copy
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ofax.common.cache import DiskCache
from ofax.common.console import log
from ofax.common.hardware import DTYPES
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError, abridge, first_line
from ofax.models.base import Adapter, Base, Gather
from ofax.models.batch import Batch
from ofax.models.card import sample_row
from ofax.models.options import Caching, ModelOptions
from ofax.models.store import newer_notes, read_adapter
from ofax.models.tensors import WEIGHTS, read_notes
from ofax.models.vlm import weights
from ofax.models.vlm.aiming import aim
from ofax.models.vlm.instructing import as_trained, own_template
from ofax.models.vlm.passes import VlmPasses
from ofax.models.vlm.processor import (
    check_tokenizer,
    limit_pixels,
    limit_tiles,
)
from ofax.models.vlm.publishing import (
    note_conversions,
    under_published_names,
    write_generation_config,
)
from ofax.models.vlm.usage import plain_usage
from ofax.records import Example, Prompt
from ofax.tasks import get_task


class NeedsOwnCode(OfaxError):
    """The model opens only with --trust-remote-code."""


class PretrainedVlm(VlmPasses):
    kind = "transformers"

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
