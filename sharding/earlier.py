"""Which split each picture is in, in the shards that are about to be replaced."""

import hashlib
import itertools
import tarfile
from pathlib import Path

from ofax.errors import OfaxError
from sharding.manifest import MANIFEST, read_manifest
from sharding.pictures import digest_without_pictures
from sharding.record import decode_examples
from sharding.storage import Storage
from sharding.verify import verify


def splits_of_pictures(out: Path, task: str) -> dict[str, str]:
    """By their SHA-256. One that was trained on counts as train, wherever else it stands."""
    if not (out / task / MANIFEST).exists():
        return {}
    storage = Storage(out)
    found: dict[str, str] = {}
    try:
        manifest = read_manifest(storage, task)
        verify(storage, {task: manifest}, contents=False)
        for name in ("test", "val", "train"):
            for shard in manifest.splits[name].shards if name in manifest.splits else ():
                found |= dict.fromkeys(_digests(out / task / shard.name), name)
    except (OfaxError, tarfile.TarError) as error:
        reason = " ".join(str(error).split())
        raise OfaxError(
            f"The pictures in {out / task} should keep their splits, but it cannot be read: "
            f"{reason:.300}\nDelete that folder to draw new splits."
        ) from None
    return found


def _digests(tar: Path) -> list[str]:
    digests = []
    with tarfile.open(tar, "r:") as archive:
        for _, members in itertools.groupby(archive, lambda member: member.name.partition(".")[0]):
            files = {
                member.name.partition(".")[2]: archive.extractfile(member) for member in members
            }
            contents = {name: file.read() for name, file in files.items() if file}
            if list(contents) == ["json"]:
                digests.append(digest_without_pictures(decode_examples("", contents)[0]))
            contents.pop("json", None)
            digests += (hashlib.sha256(data).hexdigest() for data in contents.values())
    return digests
