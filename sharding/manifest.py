"""What a task's shards hold, and where. docs/formats.md describes the files.

DATA/<task>/manifest.json        counts, checksums and the fingerprint; written last
DATA/<task>/<split>.index.npy    one RECORD row per record: where it lies in which tar
DATA/<task>/<split>.ids.npy      a hash of each example's id
    DATA/<task>/<split>-NNNNNN.tar
"""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ofax.common.config import Config
from ofax.common.files import check_version, write_json
from ofax.common.text import parse_json
from ofax.errors import OfaxError
from ofax.records import Inputs
from ofax.tasks import NAME, TASKS
from sharding.storage import Denied, Storage

FORMAT_VERSION = 4
"""Shards are written in the lowest version that holds their rows: see `_version`."""
MANIFEST = "manifest.json"

RECORD = np.dtype(
    [("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("crc32", "<u4"), ("examples", "<u4")]
)


class StoredFile(Config):
    name: str
    bytes: int
    sha256: str


class Split(Config):
    examples: int
    images: int
    fingerprint: str
    """SHA-256 over each image's own SHA-256 and examples, in the order of the examples' ids."""
    index: StoredFile
    ids: StoredFile
    shards: tuple[StoredFile, ...]


class Manifest(Config):
    format_version: int
    task: str
    fingerprint: str
    splits: dict[str, Split]
    inputs: Inputs = Inputs()
    box_format: str | None = None
    """That in which its evidence came. None if no row has any."""

    @property
    def has_evidence(self) -> bool:
        return self.box_format is not None


def write_manifest(
    folder: Path, task: str, splits: dict[str, Split], inputs: Inputs, box_format: str | None
) -> Manifest:
    manifest = Manifest(
        format_version=FORMAT_VERSION if box_format else _version(inputs),
        box_format=box_format,
        task=task,
        fingerprint=combine({name: split.fingerprint for name, split in splits.items()}),
        splits=splits,
        inputs=inputs,
    )
    later: Any = {1: {"inputs"}, 2: {"inputs": {"instruction"}}}.get(manifest.format_version)
    write_json(folder / MANIFEST, manifest.model_dump(exclude=later, exclude_none=True))
    return manifest


def _version(inputs: Inputs) -> int:
    """Of rows without evidence."""
    if inputs.instruction:
        return 3
    return 1 if inputs == Inputs() else 2


def combine(fingerprints: Mapping[str, str]) -> str:
    """One fingerprint for several named ones."""
    lines = "".join(f"{name} {value}\n" for name, value in sorted(fingerprints.items()))
    return hashlib.sha256(lines.encode()).hexdigest()


def fingerprint(manifests: Mapping[str, Manifest]) -> str:
    return combine({task: manifest.fingerprint for task, manifest in manifests.items()})


def _find(storage: Storage, task: str) -> Manifest | None:
    name = f"{task}/{MANIFEST}"
    try:
        data = storage.read(name)
    except (FileNotFoundError, NotADirectoryError):
        return None
    values = parse_json(data.decode(errors="replace"), storage.url(name))
    version = values.get("format_version") if isinstance(values, dict) else None
    check_version(version, FORMAT_VERSION, storage.url(name))
    manifest = Manifest.parse(values, storage.url(name))
    if manifest.task != task:
        raise OfaxError(f"{storage.url(task)} holds {manifest.task} shards. Rename the folder.")
    return manifest


def _find_all(storage: Storage) -> dict[str, Manifest]:
    """A bucket that may not be listed answers 403 for a file that it lacks."""
    found, refusal = {}, None
    for task in dict.fromkeys([*TASKS, *filter(NAME.fullmatch, storage.names())]):
        try:
            if manifest := _find(storage, task):
                found[task] = manifest
        except Denied as error:
            refusal = refusal or error
    if refusal and not found:
        raise refusal
    return found


def stored_box_format(storage: Storage, task: str) -> str | None:
    manifest = _find(storage, task)
    return manifest.box_format if manifest else None


def read_manifest(storage: Storage, task: str) -> Manifest:
    manifest = _find(storage, task)
    if manifest is None:
        held = ", ".join(_find_all(storage))
        raise OfaxError(
            f"{storage.root} has no finished {task} shards{held and f', only {held}'}. Make them "
            "with:\n"
            f"  ofax shard --task {task} --source RAW_FILES --out {storage.root}"
        )
    return manifest


def read_manifests(storage: Storage, tasks: Sequence[str] | None = None) -> dict[str, Manifest]:
    """The manifests of `tasks`, or of every task that has one."""
    if tasks:
        return {task: read_manifest(storage, task) for task in tasks}
    found = _find_all(storage)
    if not found:
        raise OfaxError(
            f"{storage.root} has no finished shards. Give the --out folder of `ofax shard`, which "
            "holds a folder for each task."
            + (" If the store lists no folders, also give --task." if storage.remote else "")
        )
    return found
