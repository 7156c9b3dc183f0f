"""Opens a model, by any of the kinds of name that `--model` takes."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from ofax.common.config import OnlyFor, fact, flag_of
from ofax.common.console import log
from ofax.common.files import is_run
from ofax.common.hub import pretrained_folder
from ofax.common.privacy import shareable_name, without_secrets
from ofax.common.text import read_stored_object
from ofax.errors import OfaxError
from ofax.models.base import Backbone
from ofax.models.download import download, published_checkpoint
from ofax.models.ofa.config import NAMES, PUBLISHED, SIZES
from ofax.models.ofa.convert import import_file, import_hub_folder
from ofax.models.ofa.model import Ofa, with_options
from ofax.models.options import REMOTE, Caching, ModelOptions
from ofax.models.store import CONFIG, backbone_of, is_pretrained, read_traits
from ofax.models.tensors import WEIGHTS
from ofax.models.vlm.model import PretrainedVlm
from ofax.tracking.store import as_global_store, store_for_lookup

BACKBONES: dict[str, type[Backbone]] = {
    backbone.kind: backbone for backbone in (Ofa, PretrainedVlm)
}


def load_model(options: ModelOptions) -> Backbone:
    return _with_options(_open(options), options)


def load_setup(folder: Path, options: ModelOptions) -> Backbone:
    """The model that a folder describes, with weights that the caller must then fill."""
    model = _with_marks(_backbone(folder).from_setup(folder, options), folder)
    return _with_options(model, options)


def open_cache(model: Backbone, caching: Caching, precision: str, device: torch.device) -> None:
    """Has a model that is only asked keep its tower's outputs, if the user named a folder."""
    if caching.cache_gb == 0:
        return
    if caching.cache_dir is None:
        if caching.cache_gb:
            log.warning("--cache-gb does nothing here without --cache-dir.")
    elif model.cache_features(caching, precision, device) is None:
        log.warning("--cache-dir does nothing for this model, whose tower cannot be run apart.")


def _with_options(model: Backbone, options: ModelOptions) -> Backbone:
    for name, field in ModelOptions.fields().items():
        only_for = fact(field, OnlyFor)
        if only_for and only_for.kind != model.kind and options.stated(name):
            log.warning(
                f"{flag_of(name)} does nothing for {options.model}, whose kind is {model.kind}."
            )
    model.processor.traits = options.applied_to(model.traits)
    if model.traits.max_new_tokens > model.max_positions:
        raise OfaxError(
            f"This model has {model.max_positions:,} positions. Lower --max-new-tokens."
        )
    return model


def _open(options: ModelOptions) -> Backbone:
    """Random weights come only when asked for, never because others could not be had."""
    name, path = options.model, Path(options.model).expanduser()
    if name.startswith(REMOTE):
        raise OfaxError(
            f"{name} is behind an address, so ofax can ask it, and cannot train, export or serve "
            "it. Give a model folder or a Hugging Face id."
        )
    if not options.from_scratch:
        _refuse_ambiguous(name)
    if not options.pretrained:
        if options.ema or options.trained_on:
            raise OfaxError("--ema and --trained-on are for published weights, not random ones.")
        if name not in SIZES:
            raise OfaxError(f"--from-scratch needs a size as --model: {', '.join(SIZES)}.")
        return Ofa.from_scratch(with_options(SIZES[name], options))
    if name in PUBLISHED:
        return import_file(published_checkpoint(name), options)
    if name.startswith(("http://", "https://")):
        return import_file(download(name), options)
    if path.is_file():
        return import_file(path, options)
    with local_folder(name) as folder:
        if folder:
            return _from_folder(folder, options)
    if is_hub_id(name):
        return _from_folder(pretrained_folder(name, with_code=options.trust_remote_code), options)
    raise OfaxError(
        f"There is no model {name!r}. Give a model folder, a .pt file, a Hugging Face id, "
        f"models:/name@alias, or one of nano, {', '.join(PUBLISHED)}."
    )


def is_hub_id(name: str) -> bool:
    path = Path(name).expanduser()
    is_local = path.parent.is_dir() or path.suffix == ".pt"
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not is_local


def _refuse_ambiguous(name: str) -> None:
    holds_model = any(Path(name, place, WEIGHTS).is_file() for place in (".", "model"))
    if name in NAMES and holds_model:
        raise OfaxError(
            f"{name} is the name of one of OFA's models, and also of a folder here that holds a "
            f"model. Give './{name}' for that folder, or rename it to get OFA's."
        )


@contextmanager
def local_folder(name: str, store: str | None = None) -> Iterator[Path | None]:
    """The model folder of a path, a run or a registered version, while the block lasts."""
    path = Path(name).expanduser()
    if name.startswith("models:/"):
        with tempfile.TemporaryDirectory(prefix="ofax-") as scratch:
            yield _registered_folder(name, Path(scratch), store)
    elif path.is_dir() and name not in NAMES:
        yield path / "model" if is_run(path) else path
    else:
        yield None


def lasting_name(name: str) -> str:
    """What a model that is trained from this one calls it, wherever that model goes."""
    with local_folder(name) if not name.startswith("models:/") else nullcontext() as folder:
        path = folder or Path(name).expanduser()
        return shareable_name(str(path.resolve()) if folder or path.is_file() else name)


def names_ofa(name: str) -> bool:
    """Whether `--model` means an OFA, as far as that shows without fetching from the hub."""
    with local_folder(name) as folder:
        if folder:
            return backbone_of(folder) == Ofa.kind or _is_ofa(folder)
    is_file = name.startswith(("http://", "https://")) or Path(name).expanduser().is_file()
    return name in NAMES or is_file or bool(re.search(r"\bofa\b", name, re.IGNORECASE))


def _is_ofa(folder: Path) -> bool:
    return read_stored_object(folder / CONFIG).get("model_type") == "ofa"


def _from_folder(folder: Path, options: ModelOptions) -> Backbone:
    if backbone_of(folder) is None and _is_ofa(folder):
        return import_hub_folder(folder, options)
    if options.ema or options.trained_on:
        raise OfaxError(f"--ema and --trained-on are for published OFA checkpoints, not {folder}.")
    return _with_marks(_backbone(folder).from_folder(folder, options), folder)


def _backbone(folder: Path) -> type[Backbone]:
    kind = backbone_of(folder) or PretrainedVlm.kind
    if kind not in BACKBONES:
        raise OfaxError(f"{folder} holds a model of the unknown kind {kind!r}. Upgrade ofax.")
    return BACKBONES[kind]


def _with_marks(model: Backbone, folder: Path) -> Backbone:
    """Adds what ofax noted when it wrote the folder, if it did."""
    if backbone_of(folder):
        model.pretrained = is_pretrained(folder)
        model.processor.traits = read_traits(folder)
    return model


def _registered_folder(uri: str, scratch: Path, store: str | None) -> Path:
    """Downloads a registered version. The code that is stored with it is not run."""
    import mlflow

    if not re.search("[/@]", uri.removeprefix("models:/")):
        raise OfaxError(f"Say which version: {uri}/1, {uri}/latest or {uri}@ALIAS.")
    store = store or store_for_lookup()
    try:
        with as_global_store(store):
            root = mlflow.artifacts.download_artifacts(uri, dst_path=str(scratch))
    except mlflow.MlflowException as error:
        raise OfaxError(
            f"Cannot get {uri} from {without_secrets(store)}: {error.message}\n"
            "Check the name and the alias, and MLFLOW_TRACKING_URI."
        ) from None
    folders = [path.parent for path in Path(root).glob(f"artifacts/*/{CONFIG}")]
    if len(folders) != 1:
        raise OfaxError(f"{uri} holds no ofax model folder. Register one with `ofax register`.")
    return folders[0]
