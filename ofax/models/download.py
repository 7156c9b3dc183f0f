"""Downloads published checkpoints into PyTorch's cache. A download goes on where it stopped."""

import hashlib
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import torch
from filelock import FileLock

from ofax.common.console import log
from ofax.common.files import sync
from ofax.common.hub import FETCH
from ofax.common.privacy import require_secret
from ofax.errors import OfaxError, first_line
from ofax.models.ofa.config import PUBLISHED

MIRROR_VARIABLE = "OFAX_CHECKPOINT_URL"
PUBLISHER = "https://ofa-beijing.oss-cn-beijing.aliyuncs.com/checkpoints"
_ON_THE_HUB = ("tiny", "medium", "base", "large")
ATTEMPTS = 10


def published_checkpoint(name: str) -> Path:
    file = PUBLISHED[name]
    url = f"{os.environ.get(MIRROR_VARIABLE, PUBLISHER).rstrip('/')}/{file}"
    try:
        return download(url, file)
    except OfaxError as error:
        hub = f", try --model OFA-Sys/OFA-{name}" if name in _ON_THE_HUB else ""
        raise OfaxError(
            f"{error}\nThe weights of {name} are published at {PUBLISHER}/{file}. You can also "
            f"pass that file as --model PATH/{file}{hub}, or set {MIRROR_VARIABLE} to a mirror."
        ) from None


def download(url: str, name: str | None = None) -> Path:
    """The cached copy of `url`. Of several processes, one downloads and the others wait."""
    require_secret(url)
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    name = name or f"{digest}-{Path(urlsplit(url).path).name}"
    path = Path(torch.hub.get_dir()) / "checkpoints" / name
    if path.exists():
        return path
    if url.startswith("file:"):
        if not (mirrored := Path(url2pathname(urlsplit(url).path))).is_file():
            raise OfaxError(f"There is no file {mirrored}.")
        return mirrored
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{name}.{digest}.partial")  # Never joins two addresses' bytes.
    with FileLock(f"{path}.lock"):
        if not path.exists():
            log.info(f"Downloading {url} to {path}")
            _complete(url, partial)
            partial.replace(path)
    return path


def _complete(url: str, partial: Path) -> None:
    """Hugging Face's downloader serves any address. It resumes a broken connection by itself,
    and tenacity adds the waiting for a server that is busy or down.
    """
    import tenacity
    from huggingface_hub.file_download import http_get

    def status(error: BaseException) -> int:
        return getattr(getattr(error, "response", None), "status_code", 0)

    def passes(error: BaseException) -> bool:  # With no byte yet, there is more likely no network.
        return status(error) >= 500 or (not status(error) and partial.stat().st_size > start)

    def warn(state: Any) -> None:
        log.warning(f"The download failed ({first_line(state.outcome.exception())}); retrying.")

    partial.touch()
    start = partial.stat().st_size
    try:
        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Exception) & tenacity.retry_if_exception(passes),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            wait=tenacity.wait_exponential(max=60),
            before_sleep=warn,
            reraise=True,
        ):
            with attempt, partial.open("ab") as file:
                http_get(url, file, resume_size=file.tell())
    except Exception as error:  # The client raises its HTTP library's exceptions as well.
        if status(error) != 416:  # That is the answer when every byte is here already.
            raise OfaxError(
                f"Cannot download {url}: {first_line(error)}\nThe {partial.stat().st_size:,} bytes "
                f"that came are kept, and the same command goes on from there. {FETCH}"
            ) from None
    with partial.open("rb") as whole:
        if whole.read(200).lstrip().startswith(b"<"):
            partial.unlink()
            raise OfaxError(f"{url} gave a web page, not a checkpoint. Check the address.")
    sync(partial)
