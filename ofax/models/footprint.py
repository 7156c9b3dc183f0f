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
from ofax.models.vlm.vision import CAPACITY

_TEXT_TOKENS, _TARGET_TOKENS, _IMAGE_TOKENS = 150, 50, 256


@dataclass(frozen=True)
class Footprint:
    trained: int
    frozen: int
    pass_bytes: float
    """Activations that a micro-batch shares,"""
    example_bytes: float
    """and that each of its examples adds."""
    lasting_cache_bytes: float = 0
    validation_cache_bytes: float = 0
    checked: bool = False
    """Whether the estimate is good enough to fill a GPU by."""


def footprint(options: ModelOptions, half: bool) -> Footprint:
    """`half` says that products run in a 16-bit type."""
    name, path = options.model, Path(options.model).expanduser()
    if name in SIZES or name in PUBLISHED:
        return _ofa(SIZES[name.partition("-")[0]], options, half)
    if path.is_file():
        return _ofa(size_of_file(path), options, half)
    if "://" in name or name.startswith("models:/"):
        raise OfaxError(f"Planning does not download {name}. Give its size, such as --model large.")
    folder = path if path.is_dir() else hub_folder(name, SETUP_FILES, has_config)
    folder = folder / "model" if (folder / "run.json").exists() else folder
    if backbone_of(folder) == Ofa.kind:
        return _ofa(read_config(folder), options, half, is_pretrained(folder))
    described = read_json_object(folder / CONFIG)
    for size in SIZES.values():
        if (described.get("model_type"), described.get("d_model")) == ("ofa", size.width):
            return _ofa(size, options, half)
    return _transformers(folder, options, half)


def _ofa(
    config: OfaConfig, options: ModelOptions, half: bool, pretrained: bool = True
) -> Footprint:
    model = Ofa.outline(with_options(config, options))
    model.pretrained = pretrained and options.pretrained
    model.prepare_training(options)
    return footprint_of(model, options, half=half)


def footprint_of(model: Ofa, options: ModelOptions, *, half: bool) -> Footprint:
    """Of a model that is prepared for training."""
    config, trunk = model.config, model.encoder.embed_images
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    total = sum(p.numel() for p in model.parameters())
    shared, example = training_bytes(
        config,
        half=half,
        recompute=options.activation_checkpointing,
        trunk_trains=trunk.conv1.weight.requires_grad,
        norms_train=trunk.bn1.training,
    )
    copies = 2 * total if half and not options.activation_checkpointing else 0  # 16-bit weights.
    patches = 256 * config.grid**2 * config.width * (2 if half else 4)  # Of a chunk's images.
    return Footprint(trained, total - trained, shared + copies, example, 0, patches, checked=True)


def _transformers(folder: Path, options: ModelOptions, half: bool) -> Footprint:
    import transformers

    trust = {"trust_remote_code": options.trust_remote_code}
    try:
        config = transformers.AutoConfig.from_pretrained(folder, **trust)
        with torch.device("meta"):
            network = transformers.AutoModelForImageTextToText.from_config(config, **trust)
    except (OSError, ValueError) as error:
        raise OfaxError(f"Cannot plan for {options.model}: {str(error).splitlines()[0]}") from None
    text, total = config.get_text_config(), network.num_parameters()
    network.get_encoder(modality="image").requires_grad_(bool(options.train_vision))
    for module in (network.get_input_embeddings(), network.get_output_embeddings()):
        module.requires_grad_(bool(options.train_embeddings))
    trained = network.num_parameters(only_trainable=True)
    if options.lora:
        trained = text.num_hidden_layers * 20 * text.hidden_size * options.lora
        total += trained
    tokens = _IMAGE_TOKENS * (options.image_tiles or 1) ** 2 + _TEXT_TOKENS + _TARGET_TOKENS
    layer = tokens * text.hidden_size * (60 if half else 100)
    kept = text.num_hidden_layers * (0.05 if options.activation_checkpointing else 1) + 1
    per_example = (
        layer * kept * (3 if options.train_vision else 1) + 12 * _TARGET_TOKENS * text.vocab_size
    )
    return Footprint(
        trained,
        total - trained,
        2 * total if half else 0,
        per_example,
        0 if options.train_vision else CAPACITY,
        CAPACITY,
    )
