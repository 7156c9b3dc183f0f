"""A model's size and the memory that its passes need, from its description alone.

The coefficients count the tensors that autograd keeps. docs/scaling.md compares the result with
measured peaks.
"""

from dataclasses import dataclass
from pathlib import Path

import torch

from ofax.errors import OfaxError
from ofax.models.download import PUBLISHED, hub_folder
from ofax.models.ofa.config import SIZES, OfaConfig
from ofax.models.ofa.convert import size_of_file
from ofax.models.ofa.flops import convolutions
from ofax.models.ofa.model import Ofa, read_config, with_options
from ofax.models.options import ModelOptions
from ofax.models.store import CONFIG, backbone_of
from ofax.models.vlm.tower import CAPACITY
from ofax.text import read_json_object

SOURCE_TOKENS, TARGET_TOKENS = 150, 50
"""A long VCR example, as a step's first micro-batch holds them."""
_IMAGE_TOKENS = 256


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


def footprint(options: ModelOptions, half: bool) -> Footprint:
    """`half` says that products run in a 16-bit type."""
    name, path = options.model, Path(options.model).expanduser()
    if name in SIZES or name in PUBLISHED:
        return _ofa(SIZES[name.partition("-")[0]], options, half)
    if path.is_file():
        return _ofa(size_of_file(path), options, half)
    if "://" in name or name.startswith("models:/"):
        raise OfaxError(f"Planning does not download {name}. Give its size, such as --model large.")
    folder = path if path.is_dir() else hub_folder(name, [])
    folder = folder / "model" if (folder / "run.json").exists() else folder
    if backbone_of(folder) == Ofa.kind:
        return _ofa(read_config(folder), options, half)
    described = read_json_object(folder / CONFIG)
    for size in SIZES.values():
        if (described.get("model_type"), described.get("d_model")) == ("ofa", size.width):
            return _ofa(size, options, half)
    return _transformers(folder, options, half)


def _ofa(config: OfaConfig, options: ModelOptions, half: bool) -> Footprint:
    config = with_options(config, options)
    model = Ofa.outline(config)
    model.prepare_training(options.replace(compile=False))
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    frozen = sum(p.numel() for p in model.parameters()) - trained

    value, width, length = 2 if half else 4, config.width, config.grid**2 + SOURCE_TOKENS
    maps = [outputs for outputs, _ in convolutions(config)]
    encoder_layer = length * width * (8 + 20.5 * value)
    decoder_layer = width * (TARGET_TOKENS * (12 + 26 * value) + length * 3.5 * value)
    decoder_layer += config.heads * TARGET_TOKENS * length * 4
    trunk: float = (
        value * (maps[0] + sum(maps)) * (2 if model.encoder.embed_images.bn1.training else 1)
    )
    if options.activation_checkpointing:  # Each block's input stays, and one block is recomputed.
        trunk = value * 2 * maps[0] + trunk * 0.6
        layers = 4 * width * length * config.encoder_layers + encoder_layer
    else:
        layers = config.encoder_layers * encoder_layer + config.decoder_layers * decoder_layer
    trunk *= 0.15 if options.train_vision is False else 1
    logits = 3 * 4 * TARGET_TOKENS * config.vocabulary
    biases = (config.encoder_layers + 5) * config.heads * length**2 * value
    copies = 2 * (trained + frozen) if half else 0  # Autocast's 16-bit weights.
    patches = 128 * config.grid**2 * width * value  # Kept for each image of a chunk.
    return Footprint(trained, frozen, biases + copies, trunk + layers + logits, 0, patches)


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
    tokens = _IMAGE_TOKENS * (options.image_tiles or 1) ** 2 + SOURCE_TOKENS + TARGET_TOKENS
    layer = tokens * text.hidden_size * (60 if half else 100)
    kept = text.num_hidden_layers * (0.05 if options.activation_checkpointing else 1) + 1
    per_example = (
        layer * kept * (3 if options.train_vision else 1) + 12 * TARGET_TOKENS * text.vocab_size
    )
    return Footprint(
        trained,
        total - trained,
        2 * total if half else 0,
        per_example,
        0 if options.train_vision else CAPACITY,
        CAPACITY,
    )
