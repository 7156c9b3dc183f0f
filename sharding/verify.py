"""Checks stored files against their manifest."""

import hashlib
from collections.abc import Collection, Mapping

from ofax.common.console import progress
from ofax.common.threads import ordered_map
from ofax.errors import OfaxError, abridge
from ofax.records import SPLITS
from sharding.manifest import Manifest, StoredFile
from sharding.storage import Storage

REMEDY = "Copy the shards again, or remake them with `ofax shard`."
_BLOCK = 16 << 20


def verify(
    storage: Storage,
    manifests: Mapping[str, Manifest],
    *,
    contents: bool,
    splits: Collection[str] = SPLITS,
) -> None:
    """Every file must be there at its full size; with `contents`, each byte is checked too."""
    files = [
        (f"{task}/{file.name}", file)
        for task, manifest in manifests.items()
        for name, split in manifest.splits.items()
        if name in splits
        for file in (split.index, split.ids, *split.shards)
    ]

    def problem(entry: tuple[str, StoredFile]) -> str | None:
        name, file = entry
        try:
            size = storage.size(name)
        except FileNotFoundError:
            return f"{storage.url(name)} is missing"
        if size != file.bytes:
            return f"{storage.url(name)} has {size:,} bytes and should have {file.bytes:,}"
        if contents:
            digest = hashlib.sha256()
            for start in range(0, size, _BLOCK):
                digest.update(storage.read(name, start, min(_BLOCK, size - start)))
            if digest.hexdigest() != file.sha256:
                return f"{storage.url(name)} has been altered: its checksum differs"
        return None

    results = ordered_map(problem, files, threads=8, ahead=8)
    found = progress("checking shards", len(files), iterable=results, unit=" files", leave=False)
    if problems := [text for text in found if text]:
        raise OfaxError(f"The shards are damaged:{abridge(problems)}\n{REMEDY}")
