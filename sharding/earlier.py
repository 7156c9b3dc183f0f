"""The shards that a task's folder holds already."""

import hashlib
import itertools
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ofax.common.console import progress
from ofax.common.images import Thumbnail
from ofax.common.threads import ordered_map
from ofax.errors import OfaxError
from ofax.readers.rows import Row
from ofax.records import Example
from sharding.manifest import read_manifest
from sharding.photos import Photos
from sharding.pictures import Picture, joint_name
from sharding.record import decode_examples, picture_extensions
from sharding.spool import Spool
from sharding.storage import Storage
from sharding.verify import verify

_NAME = "the stored picture "


class Damaged(OfaxError):
    pass


@dataclass(frozen=True)
class _Stored:
    split: str
    examples: list[Example]
    names: tuple[str, ...]
    extensions: list[str]


class Earlier:
    def __init__(self, out: Path, task: str) -> None:
        self.storage = Storage(out)
        self.folder = out / task
        self._task = task
        self._places: dict[str, tuple[Path, int, int]] = {}

    def load(self, spool: Spool, photos: Photos | None, workers: int) -> None:
        """Into the table `earlier`. A picture that the new rows have is not decoded again."""

        def check(stored: _Stored) -> tuple[_Stored, Picture, list[Thumbnail]]:
            name = joint_name(stored.names, stored.examples[0])
            files = stored.examples[0].pictures
            if photos is None or all(map(photos.has, files)):
                return stored, Picture.known(name, files, stored.extensions), []
            return stored, *photos.check(name, files)

        try:
            self.manifest = read_manifest(self.storage, self._task)
            verify(self.storage, {self._task: self.manifest}, contents=True)
            checked = ordered_map(check, self._records(), workers, ahead=8 * workers)
            label = f"{self._task}: reading its shards"
            for stored, picture, thumbnails in progress(label, iterable=checked, unit=" images"):
                spool.add_picture(picture)
                if photos:
                    photos.add(picture, thumbnails)
                for example in stored.examples:
                    origin = f"the {stored.split} row {example.id} in {self.folder}"
                    spool.insert("earlier", Row(stored.split, example, stored.names, origin))
        except (OfaxError, tarfile.TarError) as error:
            reason = " ".join(str(error).split())
            raise Damaged(
                f"{self.folder} holds shards that cannot be read: {reason:.300}\n"
                "Restore them, or give --replace to write over them."
            ) from None

    def _records(self) -> Iterator[_Stored]:
        for split, stored in self.manifest.splits.items():
            for path in (self.folder / shard.name for shard in stored.shards):
                with tarfile.open(path, "r:") as archive:
                    for _, members in itertools.groupby(archive, lambda m: m.name.split(".")[0]):
                        yield self._record(split, path, list(members))

    def _record(self, split: str, path: Path, members: list[tarfile.TarInfo]) -> _Stored:
        places = {m.name.partition(".")[2]: (path, m.offset_data, m.size) for m in members}
        contents = {ending: _read(*place) for ending, place in places.items()}
        endings = picture_extensions(contents)
        names = tuple(_NAME + hashlib.sha256(contents[ending]).hexdigest() for ending in endings)
        self._places.update(zip(names, map(places.__getitem__, endings), strict=True))
        extensions = [ending.rpartition(".")[2] for ending in endings]
        return _Stored(split, decode_examples(self._task, contents), names, extensions)

    def picture(self, name: str) -> bytes | None:
        return _read(*self._places[name]) if name in self._places else None


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
