"""Tells the spool which of its pictures are copies of one photo."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from ofax.common.copies import CopyFinder
from ofax.common.images import Thumbnail, check_and_shrink
from sharding.pictures import Picture, file_names
from sharding.spool import Spool


class Photos:
    def __init__(self, scratch: Path) -> None:
        self._finder = CopyFinder(scratch)
        self._digests: dict[str, tuple[int, int]] = {}
        """Each file's, with its width and height."""

    def check(self, name: str, files: Sequence[bytes]) -> tuple[Picture, list[Thumbnail]]:
        """As `Picture.of`, and with the files' thumbnails. Threads may call it side by side."""
        checked = list(map(check_and_shrink, files, file_names(name)))
        extensions = [extension for extension, _ in checked]
        return Picture.known(name, files, extensions), [thumbnail for _, thumbnail in checked]

    def has(self, data: bytes) -> bool:
        return hashlib.sha256(data).hexdigest() in self._digests

    def add(self, picture: Picture, thumbnails: Sequence[Thumbnail]) -> None:
        for digest, thumbnail in zip(picture.sha256.split("+"), thumbnails, strict=False):
            if digest not in self._digests:
                self._digests[digest] = thumbnail.original_size
                self._finder.add(thumbnail.pixels)

    def mark_copies(self, spool: Spool) -> None:
        """A photo goes by the lowest digest among its copies."""
        names: dict[int, str] = {}
        photo_of = {
            digest: names.setdefault(number, digest)
            for digest, number in sorted(zip(self._digests, self._finder.photos(), strict=True))
        }

        def photos(joined: str) -> str:
            return "+".join(photo_of.get(digest, digest) for digest in joined.split("+"))

        def pixels(joined: str) -> str:
            return str(list(map(self._digests.get, joined.split("+"))))

        spool.database.create_function("photos", 1, photos)
        spool.database.create_function("pixels", 1, pixels)
        spool.database.execute("UPDATE images SET photo = photos(sha256), pixels = pixels(sha256)")

    def close(self) -> None:
        self._finder.close()
