"""A copy of a task's shards, in which the training rows have changed."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from ofax.common.files import atomic_folder, exclusive, write_json
from ofax.common.images import check_image
from ofax.records import Example
from sharding.manifest import MANIFEST, Manifest, combine
from sharding.record import encode_example, with_extras
from sharding.spool import Picture, Record
from sharding.storage import Storage
from sharding.tars import write_split
from sharding.writer import refuse_foreign_files


def rewrite(storage: Storage, manifest: Manifest, train: Iterable[Example], out: Path) -> None:
    """`train` comes in the order of the shards. The other splits are copied byte for byte."""
    task, waiting = manifest.task, dict[str, bytes]()

    def records() -> Iterator[Record]:
        for image, group in itertools.groupby(train, lambda example: example.image):
            examples, digest = list(group), hashlib.sha256(image).hexdigest()
            picture = Picture(digest, digest, check_image(image, examples[0].id), len(image))
            bodies, waiting[digest] = list(map(encode_example, examples)), image
            stored = list(map(_stored, bodies, examples))
            yield Record(picture, [example.id for example in examples], bodies, stored)

    refuse_foreign_files(out / task)
    busy = f"Another job is writing {out / task}. Wait for it, or choose another --out."
    with exclusive(out / f".{task}.lock", busy), atomic_folder(out / task) as partial:
        splits = dict(manifest.splits)
        for split in (split for name, split in splits.items() if name != "train"):
            for file in (split.index, split.ids, *split.shards):
                system, path = storage.locate(f"{task}/{file.name}")
                system.get_file(path, str(partial / file.name))
        if written := write_split(partial, task, "train", records(), waiting.pop, workers=1):
            splits["train"] = written
        content = combine({name: split.fingerprint for name, split in splits.items()})
        write_json(
            partial / MANIFEST, Manifest(task=task, fingerprint=content, splits=splits).model_dump()
        )


def _stored(body: str, example: Example) -> str:
    extras = {"file": example.file, "columns": example.columns}
    return with_extras(body, {name: value for name, value in extras.items() if value})
