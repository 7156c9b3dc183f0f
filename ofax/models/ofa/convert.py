"""Imports published OFA weights: fairseq `.pt` files and hub folders. No pickled code runs."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ofax.common.console import log
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.models.ofa.config import FULL_VOCABULARY, PATCH, SIZES, OfaConfig, authors_conventions
from ofax.models.ofa.model import Ofa, with_options
from ofax.models.ofa.tokenizer import load_tokenizer, new_tokenizer
from ofax.models.options import ModelOptions
from ofax.models.tensors import WEIGHTS, read_tensors
from ofax.models.unpickle import fields, read_pickle

HUB_WEIGHTS = (WEIGHTS, "pytorch_model.bin")

_TABLE = "encoder.embed_tokens.weight"
_TIED = ("decoder.embed_tokens.weight", "decoder.output_projection.weight")
_CONSTANT = re.compile(r"(en|de)coder\.(version|(token|image)_rp_bucket|image_position_idx)")
_OPTIONAL = re.compile(
    r".*\.num_batches_tracked|decoder\.(embed_image_positions|image_pos_ln"
    r"|code_layernorm_embedding|image_rel_pos_table_list)\..*"
)
_MAY_BE_SHORT = re.compile(r"(en|de)coder\.embed_(image_positions|tokens)\.weight")

# The hub port's name for a layer's module, and ours, which is fairseq's.
HUB_NAMES = {
    "encoder": {"self_attn_mid_layer_norm": "attn_ln", "ffn_layer_norm": "ffn_layernorm"},
    "decoder": {
        "self_attn_mid_layer_norm": "self_attn_ln",
        "cross_attn": "encoder_attn",
        "cross_attn_layer_norm": "encoder_attn_layer_norm",
        "cross_attn_mid_layer_norm": "cross_attn_ln",
        "ffn_layer_norm": "ffn_layernorm",
    },
}

# Any other value of these changes the function without changing a tensor's shape.
_STANDARD_FLAGS = {
    "entangle_position_embedding": False,
    "scale_resids": False,
    "disable_entangle": True,
    "attn_scale_factor": 2,
    "sync_bn": False,
    "scale_embedding": False,
    "no_scale_embedding": True,
    "activation_fn": "gelu",
    "activation_function": "gelu",
    "imagenet_default_mean_and_std": False,
}
_OFA_X_TASKS = {
    "vqa_gen_x": "vqax",
    "e_snli_ve": "esnlive",
    "vcr": "vcr",
    "unify_explanation": "combined",
}


def import_file(path: Path, options: ModelOptions) -> Ofa:
    """A checkpoint that fairseq saved, or a bare state dict."""
    saved = _read(path)
    config = fields(saved.get("cfg"))
    flags = {**fields(saved.get("args")), **fields(config.get("model"))}
    task = fields(config.get("task"))
    _check_flags(flags := {**flags, **task}, path)
    state = saved.get("model", saved)
    trained_on = options.trained_on or _OFA_X_TASKS.get(task.get("_name", ""))
    extra = fields(saved.get("extra_state"))
    if options.ema or (options.ema is None and trained_on == "vqax" and extra.get("ema")):
        if not extra.get("ema"):
            raise OfaxError(f"{path} holds no moving-average weights. Leave out --ema.")
        state = {**fields(extra["ema"]), **fields(extra.get("ema_fp32_params"))}
    # Other checkpoints are starting points, which the paper fine-tunes at its own resolution.
    resolution = task.get("patch_image_size") if trained_on else None
    return _build(state, path, options, trained_on, resolution, flags, tokenizer=None)


def import_hub_folder(folder: Path, options: ModelOptions) -> Ofa:
    if options.ema:
        raise OfaxError(f"{folder} holds no moving-average weights. Leave out --ema.")
    _check_flags(flags := read_stored_object(folder / "config.json"), folder / "config.json")
    path = next((folder / name for name in HUB_WEIGHTS if (folder / name).is_file()), None)
    if path is None:
        raise OfaxError(f"{folder} has no {' or '.join(HUB_WEIGHTS)}. Download the whole folder.")
    has_own = any((folder / name).is_file() for name in ("merges.txt", "tokenizer.json"))
    tokenizer = load_tokenizer(folder, FULL_VOCABULARY) if has_own else None
    saved = _read(path)
    state = saved.get("model", saved)
    return _build(state, path, options, options.trained_on, None, flags, tokenizer)


def size_of_file(path: Path) -> OfaConfig:
    saved = _read(path)
    return _size_of(_rename(saved.get("model", saved), path), path)


def _read(path: Path) -> dict[str, Any]:
    saved = read_tensors(path) if path.suffix == ".safetensors" else read_pickle(path)
    if not isinstance(saved, dict) or not saved:
        raise OfaxError(f"{path} holds a {type(saved).__name__}, not an OFA checkpoint.")
    return saved


def _check_flags(flags: Mapping[str, Any], origin: Path) -> None:
    for name, standard in _STANDARD_FLAGS.items():
        if flags.get(name) not in (None, standard):
            raise OfaxError(
                f"{origin} was trained with {name}={flags[name]!r}, which makes it another "
                f"function than the OFA of ofax ({name}={standard!r}). Use a standard checkpoint."
            )


def _our_name(name: str) -> str:
    match name.split(".", 4):
        case [stack, "layers", index, module, rest] if module in HUB_NAMES.get(stack, {}):
            return f"{stack}.layers.{index}.{HUB_NAMES[stack][module]}.{rest}"
    return name


def _rename(state: Any, origin: Path) -> dict[str, Tensor]:
    """The model's own tensors under our names, the token table once."""
    tensors: dict[str, Tensor] = {}
    for name, value in fields(state).items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise OfaxError(f"{origin} is not an OFA checkpoint: {name!r} is not a tensor.")
        if _our_name(name) in tensors:
            raise OfaxError(f"{origin} holds {_our_name(name)} under both of its names.")
        if not _CONSTANT.fullmatch(name):
            tensors[_our_name(name)] = value
    for name in _TIED:
        if name in tensors:
            copy = tensors.pop(name)
            if not torch.equal(tensors.setdefault(_TABLE, copy).float(), copy.float()):
                raise OfaxError(f"{origin}: {name} differs from {_TABLE}, and OFA ties the two.")
    if heads := [name for name in tensors if name.startswith("classification_heads.")]:
        log.info(f"Leaving out {len(heads)} tensors of classification heads, which are not used.")
    return {name: tensor for name, tensor in tensors.items() if name not in heads}


def _size_of(tensors: Mapping[str, Tensor], origin: Path) -> OfaConfig:
    if _TABLE not in tensors:
        raise OfaxError(f"{origin} is not a whole OFA checkpoint: {_TABLE} is missing.")
    shape = tuple(tensors[_TABLE].shape)
    for config in SIZES.values():
        if shape[1:] == (config.width,):
            return config
    raise OfaxError(f"{origin}: {_TABLE} is {shape}, which fits none of {', '.join(SIZES)}.")


def _build(
    state: Any,
    origin: Path,
    options: ModelOptions,
    trained_on: str | None,
    resolution: int | None,
    flags: Mapping[str, Any],
    tokenizer: Any,
) -> Ofa:
    tensors = _rename(state, origin)
    config = _size_of(tensors, origin)
    config = config.replace(resolution=resolution or config.resolution)
    if flags.get("interpolate_position"):
        config = config.replace(learnt_grid=(flags.get("orig_patch_image_size") or 256) // PATCH)
    if trained_on:
        log.info(
            f"{origin.name} is an OFA-X model of {trained_on}: its authors' conventions apply."
        )
        config = config.replace(conventions=authors_conventions(trained_on, config.size))
    config = with_options(config, options)

    generator = torch.Generator().manual_seed(0)
    for name, wanted in Ofa.outline(config).state_dict().items():
        if name not in tensors:
            if _OPTIONAL.fullmatch(name):
                tensors[name] = torch.zeros(wanted.shape, dtype=wanted.dtype)
            continue
        # A copy: the file's tensors may be views of one another, or of the file.
        tensor = tensors[name].to(wanted.dtype, copy=True, memory_format=torch.contiguous_format)
        short = tensor.shape[1:] == wanted.shape[1:] and tensor.shape < wanted.shape
        if short and _MAY_BE_SHORT.fullmatch(name):
            count = len(wanted) - len(tensor)
            log.warning(f"{name} has {len(tensor):,} rows; appending {count:,} random ones.")
            rows = torch.randn(count, config.width, generator=generator) / config.width**0.5
            tensor = torch.cat([tensor, rows])
        tensors[name] = tensor
    return Ofa.from_tensors(config, tokenizer or new_tokenizer(config.vocabulary), tensors, origin)
