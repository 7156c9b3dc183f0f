"""A model's size, and the memory that its passes need, without loading its weights."""

import dataclasses
import functools
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

from ofax.common.files import is_run
from ofax.common.hardware import DTYPES, autocast
from ofax.common.hub import SETUP_FILES, has_config, hub_folder
from ofax.common.images import encode_image
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.batch import Batch, Row
from ofax.models.batching import CPU_BATCH_SIZE
from ofax.models.decoding import Search
from ofax.models.loading import local_folder
from ofax.models.ofa.config import PUBLISHED, SIZES, OfaConfig
from ofax.models.ofa.convert import size_of_file
from ofax.models.ofa.model import Ofa, read_config, with_options
from ofax.models.ofa.tokenizer import new_tokenizer
from ofax.models.options import ModelOptions
from ofax.models.store import CONFIG, backbone_of, is_pretrained
from ofax.models.vlm.model import PretrainedVlm
from ofax.models.vlm.weights import quantizable
from ofax.records import Example, Target
from ofax.tasks import get_task
from trainer.hardware.counting import gpu_kernels, peak_bytes
from trainer.hardware.stand_ins import training_pass
from trainer.hardware.zero import Weights, lowered_bytes
from trainer.settings.config import TrainConfig

PROMPT_TOKENS = 200
TARGET_TOKENS = 56
PHOTO = (2048, 1536)
"""A plan is for rows like a long one of VCR, with a photo of this size."""
_NF4_BYTES = 0.5 + 4 / 64
"""Four bits, and a share of a block's scale."""
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Footprint:
    weights: Weights
    pass_bytes: float
    """Activations that a micro-batch shares,"""
    example_bytes: float
    """and that each of its examples adds."""
    generation_bytes: float
    """Of a batch in validation."""
    staged_bytes: float
    """Of the host's memory, for weights before they are quantized."""


def footprint(config: TrainConfig, *, on_gpu: bool) -> Footprint:
    """`config` must state its precision."""
    with torch.device("meta"):
        model = _outline(config)
        model.prepare_training(config)
    model.hold_for_training(config.replace(quantize=None), config.precision, _HOST)
    row = _made_up_row(model)
    batch_of = functools.partial(_batch, model, row)

    def training(size: int) -> int:
        return peak_bytes(model, lambda: training_pass(model, config, batch_of(size), _HOST))

    def generating(size: int) -> int:
        def work() -> None:
            with model.inference(), autocast(config.precision, _HOST):
                model.generate(_of_other_pictures(model, row, size), Search(max_tokens=2))

        return peak_bytes(model, work)

    with gpu_kernels() if on_gpu else nullcontext():
        two, four = training(2), training(4)
        # A GPU halves a batch that does not fit, and one row needs less than it does in training.
        generation = 0 if on_gpu or not config.eval_every else generating(CPU_BATCH_SIZE)
    example = (four - two) / 2
    found = Footprint(
        weights_of(model, config), two - 2 * example, example, generation, staged_bytes=0
    )
    return _quantized(found, model, config) if config.quantize else found


def weights_of(model: Backbone, config: TrainConfig) -> Weights:
    """With those of the models that its objective loads later, once the memory has been divided."""
    judges = 0.0
    for name in config.objective_settings.models():
        with suppress(OfaxError), local_folder(name) as folder:  # Its loader names any fault.
            with torch.device("meta"):
                judge = _outline(ModelOptions(model=str(folder or name)))
            judges += lowered_bytes(judge, config.precision)
    return dataclasses.replace(Weights.of(model, config.precision), judge_bytes=judges)


def _quantized(whole: Footprint, model: Backbone, config: TrainConfig) -> Footprint:
    """bitsandbytes takes no fake tensors. It unpacks one layer at a time, and keeps no more."""
    layers = [layer.weight for *_, layer in quantizable(model.network)]
    staged = sum(weight.nbytes for weight in layers)
    packed = _NF4_BYTES * sum(weight.numel() for weight in layers)
    unpacked = max(weight.numel() for weight in layers) * DTYPES[config.precision].itemsize
    frozen_bytes = whole.weights.frozen_bytes - staged + packed
    return dataclasses.replace(
        whole,
        weights=dataclasses.replace(whole.weights, frozen_bytes=frozen_bytes),
        pass_bytes=whole.pass_bytes + unpacked,
        staged_bytes=staged,
    )


def _made_up_row(model: Backbone) -> Row:
    photo = encode_image(Image.new("RGB", PHOTO, "grey"))
    example = Example("", "vqax", " ".join(["a"] * PROMPT_TOKENS), (photo,))
    prompt = get_task("vqax").prompt(example, Target("a", " ".join(["a"] * TARGET_TOKENS)))
    (row,) = model.processor.encode_all([dataclasses.replace(prompt, own_instruction="")])
    return row._replace(
        encoded=dataclasses.replace(row.encoded, target=row.encoded.target[:TARGET_TOKENS])
    )


def _batch(model: Backbone, row: Row, size: int) -> Batch:
    """One row is a token shorter, since models skip their masks in a batch without padding."""
    shorter = dataclasses.replace(row.encoded, target=row.encoded.target[1:])
    return model.processor.batch([row._replace(encoded=shorter), *[row] * (size - 1)])


def _of_other_pictures(model: Backbone, row: Row, size: int) -> Batch:
    """Rows about one picture would share it."""
    pictures = (dataclasses.replace(row.encoded.picture, key=bytes([n])) for n in range(size))
    encoded = (dataclasses.replace(row.encoded, picture=picture) for picture in pictures)
    return model.processor.batch([row._replace(encoded=each) for each in encoded])


def _outline(options: ModelOptions) -> Backbone:
    name, path = options.model, Path(options.model).expanduser()
    if name in SIZES or name in PUBLISHED:
        return _ofa(SIZES[name.partition("-")[0]], options)
    if path.is_file():
        return _ofa(size_of_file(path), options)
    if "://" in name or name.startswith("models:/"):
        raise OfaxError(f"Planning does not download {name}. Give its size, such as --model large.")
    folder = path if path.is_dir() else hub_folder(name, SETUP_FILES, has_config)
    folder = folder / "model" if is_run(folder) else folder
    if backbone_of(folder) == Ofa.kind:
        return _ofa(read_config(folder), options, is_pretrained(folder))
    described = read_stored_object(folder / CONFIG)
    for size in SIZES.values():
        if (described.get("model_type"), described.get("d_model")) == ("ofa", size.width):
            return _ofa(size, options)
    model = PretrainedVlm.from_setup(folder, options)
    model.processor.traits = options.applied_to(model.traits)
    return model


def _ofa(config: OfaConfig, options: ModelOptions, pretrained: bool = True) -> Ofa:
    model = Ofa.outline(with_options(config, options), new_tokenizer(config.vocabulary))
    model.pretrained = pretrained and options.pretrained
    model.processor.traits = options.applied_to(model.traits)
    return model
