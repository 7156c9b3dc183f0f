"""Fetches published weights into the usual caches: PyTorch's for files, Hugging Face's for ids."""

import hashlib
import http.client
import os
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

import torch
from filelock import FileLock

from ofax.console import log, progress
from ofax.errors import OfaxError
from ofax.files import atomic_file

MIRROR_VARIABLE = "OFAX_CHECKPOINT_URL"
PUBLISHER = "https://ofa-beijing.oss-cn-beijing.aliyuncs.com/checkpoints"
PUBLISHED = {
    **{size: f"ofa_{size}.pt" for size in ("tiny", "medium", "base", "large", "huge")},
    "base-caption": "caption_base_best.pt",
    "large-caption": "caption_large_best_clean.pt",
    "huge-caption": "caption_huge_best.pt",
    "base-snli-ve": "snli_ve_base_best.pt",
    "large-snli-ve": "snli_ve_large_best.pt",
}
_ON_THE_HUB = ("tiny", "medium", "base", "large")


def published_checkpoint(name: str) -> Path:
    file = PUBLISHED[name]
    url = f"{os.environ.get(MIRROR_VARIABLE, PUBLISHER).rstrip('/')}/{file}"
    try:
        return download(url, file)
    except OfaxError as error:
        hub = f", try --model OFA-Sys/OFA-{name}" if name in _ON_THE_HUB else ""
        raise OfaxError(
            f"{error}\nThe weights of {name} are published at {PUBLISHER}/{file}. Fetch that file "
            f"and pass it as --model PATH/{file}{hub}, or set {MIRROR_VARIABLE} to a mirror."
        ) from None


def download(url: str, name: str | None = None) -> Path:
    """The cached copy of `url`. Of several processes, one downloads and the others wait."""
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    name = name or f"{digest}-{Path(urlsplit(url).path).name}"
    path = Path(torch.hub.get_dir()) / "checkpoints" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                log.info(f"Downloading {url} to {path}")
                try:
                    _copy(url, path)
                except (OSError, http.client.HTTPException) as error:
                    raise OfaxError(f"Cannot download {url}: {error}.") from None
    return path


def _copy(url: str, path: Path) -> None:
    """Unlike torch.hub's downloader, this keeps no file that was cut short."""
    with urllib.request.urlopen(url, timeout=60) as response, atomic_file(path) as file:
        size = int(response.headers.get("Content-Length", 0))
        if response.headers.get_content_type() == "text/html":
            raise OSError("the server sent a web page, not a checkpoint")
        with progress(path.name, size or None, unit="B", unit_scale=True) as bar:
            while block := response.read(1 << 20):
                bar.update(file.write(block))
        if file.tell() < size:
            raise OSError(f"it ended after {file.tell():,} of {size:,} bytes")


def hub_folder(repository: str, files: Sequence[str]) -> Path:
    """The cached folder of a Hugging Face repository, with those of `files` that it has."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        folder = Path(hf_hub_download(repository, "config.json")).parent
        for name in files:
            try:
                hf_hub_download(repository, name)
            except EntryNotFoundError:
                continue  # The importer says so if it was needed.
    except Exception as error:  # The client raises its HTTP library's exceptions as well.
        reason = str(error).strip().splitlines()[0]
        raise OfaxError(
            f"{repository} is not a file or folder here, and Hugging Face did not give it: "
            f"{reason}\nCheck the name, or fetch https://huggingface.co/{repository} on another "
            "machine and pass its folder as --model."
        ) from None
    return folder
