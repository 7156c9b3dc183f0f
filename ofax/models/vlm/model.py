"""A transformers model as a backbone. Its folder also opens in plain transformers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from ofax.errors import OfaxError, abridge
from ofax.models.base import MAX_NEW_TOKENS, Backbone, Batch, Gather
from ofax.models.features import FeatureCache
from ofax.models.options import ModelOptions
from ofax.models.vlm.processor import ChatProcessor, check_tokenizer, limit_tiles
from ofax.models.vlm.tower import CAPACITY, CachedForward

_ADAPTER = "default"


class PretrainedVlm(Backbone):
    kind = "transformers"
    ignored_options = ("resolution", "boxes", "batch_norm", "drop_path")
    processor: ChatProcessor

    def __init__(self, network: Any, processor: Any) -> None:
        super().__init__()
        self.network = network
        ends = network.generation_config.eos_token_id
        ends = [*(ends if isinstance(ends, list) else [ends]), processor.tokenizer.eos_token_id]
        self.processor = ChatProcessor(processor, [end for end in ends if end is not None])
        self._vision = self.tower.forward = CachedForward(self.tower)
        self._tower_frozen = False

    @property
    def tower(self) -> Any:
        return self.network.get_encoder(modality="image")

    @classmethod
    def from_folder(cls, folder: Path, options: ModelOptions) -> Self:
        import transformers

        with _opening(options.model):
            network, report = transformers.AutoModelForImageTextToText.from_pretrained(
                folder,
                dtype=torch.float32,
                output_loading_info=True,
                trust_remote_code=options.trust_remote_code,
            )
        problems = [f"missing: {name}" for name in sorted(report["missing_keys"])]
        problems += [f"unknown: {name}" for name in sorted(report["unexpected_keys"])]
        if problems:
            raise OfaxError(f"The tensors in {folder} do not fit its config:{abridge(problems)}")
        return cls._with_processor(network, folder, options)

    @classmethod
    def from_setup(cls, folder: Path, options: ModelOptions) -> Self:
        import transformers

        trust = {"trust_remote_code": options.trust_remote_code}
        with _opening(str(folder)):
            config = transformers.AutoConfig.from_pretrained(folder, **trust)
            network = transformers.AutoModelForImageTextToText.from_config(
                config, dtype=torch.float32, **trust
            )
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
        check_tokenizer(processor.tokenizer, network.get_input_embeddings().num_embeddings, folder)
        if options.image_tiles or not hasattr(network.config, "ofax"):  # Ours keep their own.
            tiles = options.image_tiles or 1
            limit_tiles(processor.image_processor, tiles, asked=tiles > 1)
        return cls(network, processor)

    def save_setup(self, folder: Path) -> dict[str, Any]:
        self.processor.processor.save_pretrained(folder)
        self.network.generation_config.save_pretrained(folder)
        return json.loads(self.network.config.to_json_string())

    def prepare_training(self, options: ModelOptions) -> None:
        if options.dropout is not None:
            for module in self.network.modules():
                if isinstance(module, nn.Dropout):
                    module.p = options.dropout
                for name in ("dropout", "attention_dropout"):
                    if isinstance(getattr(module, name, None), float):
                        setattr(module, name, options.dropout)
        self._tower_frozen = not options.train_vision
        embeddings = [self.network.get_input_embeddings(), self.network.get_output_embeddings()]
        if options.lora:
            self._add_adapters(options.lora, [*embeddings, *self.tower.modules()])
        self.tower.requires_grad_(not self._tower_frozen)
        for module in embeddings:
            module.requires_grad_(bool(options.train_embeddings))
        if options.activation_checkpointing:
            self.network.gradient_checkpointing_enable({"use_reentrant": False})
            self.network.disable_input_require_grads()  # Only the reentrant kind needs them.
        if self._tower_frozen:
            self._vision.cache = FeatureCache(CAPACITY)
        self.train()

    def _add_adapters(self, rank: int, excluded: list[nn.Module]) -> None:
        import peft

        names = [
            name
            for name, module in self.network.named_modules()
            if isinstance(module, nn.Linear) and module not in excluded
        ]
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=names)
        peft.inject_adapter_in_model(config, self.network, _ADAPTER)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.tower.train(mode and not self._tower_frozen)
        return self

    def blocks(self) -> list[nn.Module]:
        # One rank may find an image in its cache while another runs the tower. As one block,
        # the tower is gathered by both all the same.
        return [self.tower] if self._tower_frozen else []

    def tensors(self, gather: Gather) -> Iterator[tuple[str, Tensor]]:
        """Under transformers' own names, with adapters merged into the weights that they adapt."""
        for prefixed, tensor in super().tensors(gather):
            name = prefixed.removeprefix("network.")
            if ".lora_" in name:
                continue
            if name.endswith(".base_layer.weight"):
                layer = self.network.get_submodule(name.removesuffix(".base_layer.weight"))
                up, down = (gather(part[_ADAPTER].weight) for part in (layer.lora_B, layer.lora_A))
                tensor = tensor + layer.scaling[_ADAPTER] * up @ down
            yield name.replace(".base_layer.", "."), tensor

    @contextmanager
    def inference(self) -> Iterator[None]:
        lasting = self._vision.cache
        self._vision.cache = lasting or FeatureCache(CAPACITY)
        try:
            with super().inference():
                yield
        finally:
            self._vision.cache = lasting

    def forward(self, batch: Batch) -> Tensor:
        def targets_only(_head: nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0].flatten(0, 1)[batch.inputs["target_places"]][None]

        with self.network.get_output_embeddings().register_forward_pre_hook(targets_only):
            return self.network(**_inputs(batch, "answered"), use_cache=False).logits[0]

    def generate(self, batch: Batch, max_tokens: int = MAX_NEW_TOKENS) -> list[list[int]]:
        inputs = _inputs(batch, "open")
        ids = self.network.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
            eos_token_id=self.processor.end_tokens,
            pad_token_id=self.processor.padding,
        )
        pairs = zip(
            batch.inputs["forced_prefixes"],
            ids[:, inputs["input_ids"].shape[1] :].tolist(),
            strict=True,
        )
        return [forced_prefix + self.processor.up_to_end(new) for forced_prefix, new in pairs]

    def tokens_spent(self, output: Sequence[int], forced_prefix: Sequence[int]) -> int:
        return len(output) - len(forced_prefix)


@contextmanager
def _opening(name: str) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if "trust_remote_code" in str(error):
            raise OfaxError(
                f"{name} needs to run Python code from its repository. Read that code, and "
                "if you trust it, pass --trust-remote-code."
            ) from None
        reason = str(error).strip().splitlines()[0]
        raise OfaxError(f"Cannot open {name} as an image-text-to-text model: {reason}") from None


def _inputs(batch: Batch, text: str) -> dict[str, Tensor]:
    named = ((*name.partition("."), value) for name, value in batch.inputs.items())
    return {name: value for group, _, name, value in named if group in (text, "image")}
