"""OFA as a backbone: an encoder over patches and tokens, and a decoder whose output layer is the
token table.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.batch import Batch
from ofax.models.decoding import Output, Search
from ofax.models.features import FeatureCache
from ofax.models.ofa.block import Block
from ofax.models.ofa.config import BINS, MAX_POSITIONS, PAD, OfaConfig
from ofax.models.ofa.cpu.kernels import linear
from ofax.models.ofa.flops import training_flops, trunk_flops
from ofax.models.ofa.generate import generate
from ofax.models.ofa.layers import Layer
from ofax.models.ofa.network import Decoder, Encoder, Memory
from ofax.models.ofa.processor import OfaProcessor, decoder_inputs
from ofax.models.ofa.tokenizer import load_tokenizer, new_tokenizer
from ofax.models.options import ModelOptions
from ofax.models.tensors import WEIGHTS, check_tensors, read_tensors

T = TypeVar("T")

_PATCH_CACHE_BYTES = 1 << 30


def with_options(config: OfaConfig, options: ModelOptions) -> OfaConfig:
    conventions = config.conventions.replace(boxes=options.boxes or config.conventions.boxes)
    return config.replace(
        resolution=options.resolution or config.resolution, conventions=conventions
    )


def read_config(folder: Path) -> OfaConfig:
    path = folder / "config.json"
    values = {key: value for key, value in read_stored_object(path).items() if key != "ofax"}
    return OfaConfig.parse(values, str(path))


class Ofa(Backbone):
    kind = "ofa"
    max_positions = MAX_POSITIONS
    processor: OfaProcessor

    def __init__(self, config: OfaConfig, tokenizer: Any) -> None:
        super().__init__()
        self.config, self.processor = config, OfaProcessor(config, tokenizer)
        self.encoder, self.decoder = Encoder(config), Decoder(config)
        self._patches: FeatureCache | None = None
        self._last_encoded: tuple[Batch, Memory] | None = None

    @classmethod
    def outline(cls, config: OfaConfig, tokenizer: Any = ()) -> Self:
        """The model's shapes, without memory for its weights."""
        with torch.device("meta"):
            return cls(config, tokenizer)

    @classmethod
    def from_scratch(cls, config: OfaConfig) -> Self:
        model = cls.outline(config, new_tokenizer(config.vocabulary)).to_empty(device="cpu")
        for name, module in model.named_modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, nn.LayerNorm | nn.BatchNorm2d):
                module.reset_parameters()
            elif isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=0.02)
                if isinstance(module, nn.Linear):
                    nn.init.zeros_(module.bias)
            elif name.endswith("_attn"):
                nn.init.ones_(module.c_attn)
        nn.init.zeros_(model.encoder.embed_tokens.weight[PAD])
        model.pretrained = False
        return model

    @classmethod
    def from_tensors(
        cls, config: OfaConfig, tokenizer: Any, tensors: Mapping[str, Tensor], origin: object
    ) -> Self:
        """Takes over `tensors`, which must be exactly the model's."""
        model = cls.outline(config, tokenizer)
        check_tensors(tensors, model.state_dict(), origin)
        model.load_state_dict(tensors, assign=True)
        return model

    @classmethod
    def from_folder(cls, folder: Path, options: ModelOptions) -> Self:
        config, weights = with_options(read_config(folder), options), folder / WEIGHTS
        tokenizer = load_tokenizer(folder, config.vocabulary)
        return cls.from_tensors(config, tokenizer, read_tensors(weights), weights).float()

    @classmethod
    def from_setup(cls, folder: Path, options: ModelOptions) -> Self:
        config = read_config(folder)
        return cls.outline(config, load_tokenizer(folder, config.vocabulary)).to_empty(device="cpu")

    def keep_tidying(self) -> None:
        """For a stored run that began when every task's prompts were tidied."""
        conventions = self.config.conventions.replace(tidies_own_tasks=True)
        self.config = self.config.replace(conventions=conventions)
        self.processor.conventions = conventions

    def save_setup(self, folder: Path) -> dict[str, Any]:
        self.processor.tokenizer.save_pretrained(folder)
        return self.config.model_dump()

    def prepare_training(self, options: ModelOptions) -> None:
        if options.lora:
            raise OfaxError("--lora is for transformers models. OFA trains whole: leave it out.")
        dropout = 0.1 if options.dropout is None else options.dropout
        drop_path = 0.1 if options.drop_path is None else options.drop_path
        for stack in (self.encoder, self.decoder):
            stack.dropout = dropout
            for index, layer in enumerate(stack.layers):
                assert isinstance(layer, Layer)
                layer.set_rates(dropout, drop_path * index / max(len(stack.layers) - 1, 1))
        for block in self._all(Block):
            block.recompute = options.activation_checkpointing
        trunk = self.encoder.embed_images
        trunk.requires_grad_(options.train_vision is not False)
        default_norm = "frozen" if self.pretrained else "train"
        trunk.frozen_statistics = (options.batch_norm or default_norm) == "frozen"
        embeddings = options.train_embeddings
        self.encoder.embed_tokens.requires_grad_(
            not self.pretrained if embeddings is None else embeddings
        )
        self.train()

    def _all(self, kind: type[T]) -> list[T]:
        return [module for module in self.modules() if isinstance(module, kind)]

    @torch.no_grad()
    def order_location_tokens(self) -> None:
        """As waves, of lengths from four sides of the picture down to an eighth of one."""
        if self.pretrained:
            return
        table = self.encoder.embed_tokens.weight[-BINS:]
        places = torch.arange(BINS) / max(self.processor.box_scale((1, 1), 1))
        angles = 2 * torch.pi * places[:, None] * torch.logspace(-2, 3, table.shape[1] // 2, base=2)
        table.copy_(2**0.5 * table.std() * torch.cat([angles.sin(), angles.cos()], 1))

    def blocks(self) -> list[nn.Module]:
        # Folding reads the trunk's weights before its blocks are entered.
        return [*self._all(Block if self.encoder.embed_images.bn1.training else Layer)]

    def set_compiled(self, on: bool, backend: Any = "inductor") -> None:
        for block in self._all(Block):
            block.set_compiled(on, backend)

    def flops(self, batch: Batch) -> int:
        trains = {
            "trunk_trains": self.encoder.embed_images.conv1.weight.requires_grad,
            "table_trains": self.encoder.embed_tokens.weight.requires_grad,
        }
        lengths = (
            (batch.inputs[name] != PAD).sum(1).tolist() for name in ("source", "decoder_input")
        )
        each = (training_flops(self.config, *pair, **trains) for pair in zip(*lengths, strict=True))
        keys = batch.inputs.get("image_keys", ())
        repeats = len(keys) - len(set(keys)) if batch.shares else 0
        return sum(each) - repeats * trunk_flops(self.config, trains=trains["trunk_trains"])

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Here the trunk runs once for each image, and the encoder once for each batch."""
        self._patches = FeatureCache(_PATCH_CACHE_BYTES)
        try:
            with super().inference():
                yield
        finally:
            self._patches = self._last_encoded = None

    def _encode(self, batch: Batch) -> Memory:
        source = batch.inputs["source"]
        if self._patches is None:
            return self.encoder(self._patches_to_train(batch), source)
        if self._last_encoded is None or self._last_encoded[0] is not batch:
            self._last_encoded = None  # Its memory is free for this batch.

            def patches_of(rows: list[int]) -> list[Tensor]:
                return list(self.encoder.patches(self._pixels(batch, rows)))

            patches = self._patches.lookup(batch.inputs["image_keys"], patches_of)
            self._last_encoded = (batch, self.encoder(torch.stack(patches), source))
        return self._last_encoded[1]

    def _patches_to_train(self, batch: Batch) -> Tensor:
        """The encoder reads picture and text together, so rows can share only the trunk."""
        if not batch.shares:
            return self.encoder.patches(self._pixels(batch))
        keys = batch.inputs["image_keys"]
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        patches = self.encoder.patches(self._pixels(batch, list(map(keys.index, places))))
        of_rows = torch.tensor([places[key] for key in keys])
        return patches.index_select(0, of_rows.to(patches.device, non_blocking=True))

    def _pixels(self, batch: Batch, rows: list[int] | None = None) -> Tensor:
        """Normalised, of those rows or of all."""
        device = batch.targets.device
        if "pixels" not in batch.inputs:
            pictures = batch.inputs["pictures"]
            wanted = pictures if rows is None else [pictures[row] for row in rows]
            return _normalise(self.processor.stack_pixels(wanted).to(device, non_blocking=True))
        if rows is None:
            return _normalise(batch.inputs["pixels"])
        return _normalise(batch.inputs["pixels"][torch.tensor(rows).to(device, non_blocking=True)])

    def forget_batch(self) -> None:
        self._last_encoded = None
        if self._patches is not None:
            self._patches.clear()

    def forward(self, batch: Batch) -> Tensor:
        return self._logits(batch, batch.inputs["decoder_input"], batch.inputs["target_places"])

    def reply_logits(self, batch: Batch, replies: Sequence[Sequence[int]]) -> Tensor:
        inputs = decoder_inputs(replies, self.config.conventions.start_tokens)  # As it generates.
        return self._logits(batch, *(tensor.to(batch.targets.device) for tensor in inputs))

    def _logits(self, batch: Batch, decoder_input: Tensor, places: Tensor) -> Tensor:
        memory, table = self._encode(batch), self.encoder.embed_tokens
        states = self.decoder(table(decoder_input), memory)
        return linear(states.flatten(0, 1)[places], table.weight)

    def generate(self, batch: Batch, search: Search) -> list[Output]:
        table, starts = self.encoder.embed_tokens, self.config.conventions.start_tokens
        return generate(self.decoder, table, self._encode(batch), search, starts)


def _normalise(pixels: Tensor) -> Tensor:
    """Bytes become floats from -1 to 1. Floats are taken to be that already."""
    return pixels if pixels.is_floating_point() else pixels.float().div_(127.5).sub_(1)
