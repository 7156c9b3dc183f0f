"""Files from Hugging Face. The cache is asked first, so a node without network never waits."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ofax.errors import OfaxError, first_line

FETCH = (
    "On a machine with network that shares this one's cache, run `ofax fetch` with the same flags."
)
SETUP_FILES = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken")
"""A model's config, tokenizer and processor."""
_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")


class NotFetched(OfaxError):
    pass


def hub_folder(repository: str, patterns: Sequence[str], whole: Callable[[Path], bool]) -> Path:
    """The repository's folder in the cache, with its files that match `patterns`.

    `whole` says whether a folder has what the caller needs: other programs cache single files.
    """
    from huggingface_hub import snapshot_download

    snapshot = functools.partial(
        snapshot_download,
        repository,
        allow_patterns=list(patterns),
        ignore_patterns=["onnx/*", "coreml/*"],
    )
    with suppress(FileNotFoundError):
        folder = Path(snapshot(local_files_only=True))
        if whole(folder):
            return folder
    try:
        return Path(snapshot())
    except Exception as error:  # The client raises its HTTP library's exceptions as well.
        reason = first_line(error)
        raise NotFetched(
            f"{repository} is not in the Hugging Face cache, and cannot be downloaded: {reason}\n"
            f"Check the name. {FETCH}"
        ) from None


def has_config(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def _has_weights(folder: Path) -> bool:
    return has_config(folder) and any(any(folder.glob(pattern)) for pattern in _WEIGHTS)


def pretrained_folder(repository: str, *, with_code: bool = False) -> Path:
    """A whole model: its setup, and its weights in one format."""
    setup = [*SETUP_FILES, "*.py"] if with_code else SETUP_FILES
    for weights in _WEIGHTS:
        if _has_weights(folder := hub_folder(repository, [*setup, weights], _has_weights)):
            return folder
    raise NotFetched(f"The weights of {repository} are not here. Check the name. {FETCH}")
