"""A copy of a task's shards, in which the training rows have changed."""

import io
import itertools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from ofax.common.files import atomic_folder, exclusive
from ofax.errors import OfaxError
from ofax.readers.assets import Assets
from ofax.records import Example
from sharding.manifest import Manifest, write_manifest
from sharding.pictures import Picture, digest_without_pictures, joint_name
from sharding.record import Record, encode_example, extras_of, with_extras
from sharding.remembered import COLUMNS
from sharding.storage import Denied, Storage
from sharding.tars import copy_split, write_split
from sharding.writer import refuse_foreign_files


def rewrite(storage: Storage, manifest: Manifest, train: Iterable[Example], out: Path) -> None:
    """`train` comes in the order of the shards. The other splits are copied byte for byte."""
    task = manifest.task
    waiting = Assets([], scratch=out)

    box_format = manifest.box_format

    def records() -> Iterator[Record]:
        nonlocal box_format
        grouped = itertools.groupby(train, lambda e: e.pictures or digest_without_pictures(e))
        for _, group in grouped:
            examples = list(group)
            if any(example.model_evidence for example in examples):
                box_format = box_format or "corners"
            files = examples[0].pictures
            names = list(map(waiting.keep, files))
            picture = Picture.of(joint_name(names, examples[0]), files)
            bodies = list(map(encode_example, examples))
            stored = list(map(with_extras, bodies, map(extras_of, examples)))
            yield Record(picture, [example.id for example in examples], bodies, stored)

    refuse_to_lose_rows(storage, manifest, out)
    busy = f"Another job is writing {out / task}. Wait for it, or choose another --out."
    with exclusive(out / f".{task}.lock", busy), atomic_folder(out / task) as partial:
        splits = dict(manifest.splits)
        for split in (split for name, split in splits.items() if name != "train"):
            copy_split(storage, task, split, partial)
        if written := write_split(partial, task, "train", records(), waiting.read, workers=1):
            splits["train"] = written
        with suppress(FileNotFoundError, Denied):
            (partial / COLUMNS).write_bytes(storage.read(f"{task}/{COLUMNS}"))
        write_manifest(partial, task, splits, manifest.inputs, box_format)


def refuse_to_lose_rows(storage: Storage, manifest: Manifest, out: Path) -> None:
    """`out` may hold an earlier copy of these shards, and no other rows of the task."""
    task = manifest.task
    refuse_foreign_files(out / task)
    for path in (out / task).glob("*.ids.npy"):
        split = manifest.splits.get(path.name.partition(".")[0])
        ours = np.load(io.BytesIO(storage.read(f"{task}/{split.ids.name}"))) if split else []
        if not np.isin(np.load(path), ours).all():
            raise OfaxError(f"{out / task} holds other rows, which would go. Choose another --out.")
