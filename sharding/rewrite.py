"""A copy of a task's shards, in which the training rows have changed."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from ofax.common.files import atomic_folder, exclusive
from ofax.records import Example
from sharding.manifest import Manifest, write_manifest
from sharding.pictures import Picture, digest_without_pictures, joint_name
from sharding.record import encode_example, with_extras
from sharding.spool import Record
from sharding.storage import Storage
from sharding.tars import write_split
from sharding.writer import refuse_foreign_files


def rewrite(storage: Storage, manifest: Manifest, train: Iterable[Example], out: Path) -> None:
    """`train` comes in the order of the shards. The other splits are copied byte for byte."""
    task, waiting = manifest.task, dict[str, bytes]()

    def records() -> Iterator[Record]:
        grouped = itertools.groupby(train, lambda e: e.pictures or digest_without_pictures(e))
        for number, (_, group) in enumerate(grouped):
            examples = list(group)
            files = examples[0].pictures
            names = [f"picture {place} of record {number}" for place in range(len(files))]
            waiting.update(zip(names, files, strict=True))
            picture = Picture.of(joint_name(names, examples[0]), files)
            bodies = list(map(encode_example, examples))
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
        write_manifest(partial, task, splits, manifest.inputs)


def _stored(body: str, example: Example) -> str:
    extras = {"file": example.file, "columns": example.columns}
    return with_extras(body, {name: value for name, value in extras.items() if value})
