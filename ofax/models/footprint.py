"""A model's size and the memory that its passes need, without loading its weights."""

from dataclasses import dataclass
from pathlib import Path

import torch

from ofax.common.hub import SETUP_FILES, has_config, hub_folder
from ofax.common.text import read_json_object
from ofax.errors import OfaxError
from ofax.models.download import PUBLISHED
from ofax.models.ofa.activations import training_bytes
from ofax.models.ofa.config import SIZES, OfaConfig
from ofax.models.ofa.convert import size_of_file
from ofax.models.ofa.model import Ofa, read_config, with_options
from ofax.models.options import ModelOptions
from ofax.models.store import CONFIG, backbone_of, is_pretrained
from ofax.models.vlm import weights
from ofax.models.vlm.activations import Sizes
from ofax.models.vlm.model import PretrainedVlm

_NF4_BYTES = 0.5 + 4 / 64
"""Four bits, and a share of a block's scale."""


@dataclass(frozen=True)
class Footprint:
    trained: int
    frozen: int
    frozen_bytes: float
    gathered_bytes: float
    """The whole model, as ZeRO-3 gathers it to generate."""
    pass_bytes: float
    """Activations that a micro-batch shares,"""
    example_bytes: float
    """and that each of its examples adds."""
    generation_bytes: float
    """For each example of a batch."""
    remembered_bytes: float = 0
    """Of the host's memory, for each picture that training has seen."""
    staged_bytes: float = 0
    """Of the host's memory, for weights before they are quantized."""
    validation_cache_bytes: float = 0
    checked: bool = False
    """Whether the estimate is good enough to fill a GPU by."""


def footprint(options: ModelOptions, half: bool, replies: int = 1) -> Footprint:
    """`half` says that products run in a 16-bit type. Each prompt is trained on `replies`."""
    name, path = options.model, Path(options.model).expanduser()
    if name in SIZES or name in PUBLISHED:
        return _ofa(SIZES[name.partition("-")[0]], options, half, replies)
    if path.is_file():
        return _ofa(size_of_file(path), options, half, replies)
    if "://" in name or name.startswith("models:/"):
        raise OfaxError(f"Planning does not download {name}. Give its size, such as --model large.")
    folder = path if path.is_dir() else hub_folder(name, SETUP_FILES, has_config)
    folder = folder / "model" if (folder / "run.json").exists() else folder
    if backbone_of(folder) == Ofa.kind:
        return _ofa(read_config(folder), options, half, replies, is_pretrained(folder))
    described = read_json_object(folder / CONFIG)
    for size in SIZES.values():
        if (described.get("model_type"), described.get("d_model")) == ("ofa", size.width):
            return _ofa(size, options, half, replies)
    return _transformers(folder, options, half, replies)


def _ofa(
    config: OfaConfig, options: ModelOptions, half: bool, replies: int, pretrained: bool = True
) -> Footprint:
    model = Ofa.outline(with_options(config, options))
    model.pretrained = pretrained and options.pretrained
    model.prepare_training(options)
    return footprint_of(model, options, half=half, replies=replies)


def footprint_of(
    model: Ofa | PretrainedVlm, options: ModelOptions, *, half: bool, replies: int
) -> Footprint:
    """Of a model that is prepared for training."""
    if isinstance(model, PretrainedVlm):
        return _of_vlm(model, options, half, replies)
    config, trunk = model.config, model.encoder.embed_images
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    total = sum(p.numel() for p in model.parameters())
    shared, example = training_bytes(
        config,
        half=half,
        recompute=options.activation_checkpointing,
        trunk_trains=trunk.conv1.weight.requires_grad,
        norms_train=trunk.bn1.training,
        replies=replies,
    )
    copies = 2 * total if half and not options.activation_checkpointing else 0  # 16-bit weights.
    patches = 256 * config.grid**2 * config.width * (2 if half else 4)  # Of a chunk's images.
    return Footprint(
        trained,
        total - trained,
        frozen_bytes=4 * (total - trained),
        gathered_bytes=4 * total,
        pass_bytes=shared + copies,
        example_bytes=example,
        generation_bytes=model.generation_bytes(half=half),
        validation_cache_bytes=patches,
        checked=replies == 1,
    )


def _transformers(folder: Path, options: ModelOptions, half: bool, replies: int) -> Footprint:
    with torch.device("meta"):
        model = PretrainedVlm.from_setup(folder, options)
        model.prepare_training(options)
    return _of_vlm(model, options, half, replies)


def _of_vlm(model: PretrainedVlm, options: ModelOptions, half: bool, replies: int) -> Footprint:
    network, sizes = model.network, Sizes.of(model.network.config, model.processor, half=half)
    trained, total = network.num_parameters(only_trainable=True), network.num_parameters()
    layers = [layer.weight.numel() for *_, layer in weights.quantizable(network)]
    small, held = sum(layers) * bool(options.quantize), 4 if options.frozen_fp32 else sizes.value
    recompute, tower_trains = options.activation_checkpointing, bool(options.train_vision)
    cast = (total if options.frozen_fp32 else trained) * 2 * half  # Autocast's copies.
    return Footprint(
        trained,
        total - trained,
        frozen_bytes=small * _NF4_BYTES + (total - trained - small) * held,
        gathered_bytes=total * sizes.value
        + network.get_input_embeddings().weight.numel() * 2 * half,
        pass_bytes=cast + bool(small) * 2 * max(layers, default=0) * sizes.value,
        example_bytes=sizes.training_bytes(
            recompute=recompute, tower_trains=tower_trains, replies=replies
        ),
        generation_bytes=sizes.generation_bytes(options.max_new_tokens or model.max_new_tokens),
        staged_bytes=small * sizes.value,
        remembered_bytes=sizes.feature_bytes() * bool(model.processor.remembers),
    )
