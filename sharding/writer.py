"""Raw files to WebDataset tars, in three passes: read the rows, check the images, write.

Nothing is written until every row and image has passed, and the task's folder appears only
when it is whole.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.console import log, progress
from ofax.common.csv_files import format_table
from ofax.common.files import atomic_folder, exclusive, write_text
from ofax.common.threads import ordered_map, usable_cores
from ofax.errors import OfaxError, abridge
from ofax.readers import PUBLISHED, read_task
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_TRAIN, Renames
from ofax.readers.rows import Dropped, Row
from ofax.readers.tables.hugging_face import is_hub_id
from ofax.records import SPLITS
from sharding.earlier import splits_of_pictures
from sharding.manifest import MANIFEST, Manifest, write_manifest
from sharding.pictures import Picture, file_names
from sharding.reading import SHOWN_ROWS, Reading, ShownRow
from sharding.record import decode_examples, encode_examples
from sharding.spool import Spool
from sharding.tars import SHARD_BYTES, write_split


@dataclass(frozen=True)
class Summary:
    manifest: Manifest
    dropped: Counter[str]
    """How many rows were left out, for each reason."""
    reading: Reading


def shard_task(
    task: str,
    source: Path | Sequence[Any],
    out: Path,
    *,
    split: str | None = None,
    skip_bad: bool = False,
    images: Sequence[Path] = (),
    columns: Renames | None = None,
    optional_pictures: bool = False,
    workers: int | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Summary:
    """Writes `out/<task>/`, replacing the task's earlier shards."""
    sources = [source] if isinstance(source, Path) else source
    paths = [s for s in sources if isinstance(s, Path) and (task in PUBLISHED or not is_hub_id(s))]
    if absent := [path for path in paths if not path.exists()]:
        raise OfaxError(f"There is no {absent[0]}. Give --source the dataset's folder or file.")
    folder = out / task
    refuse_foreign_files(folder)
    workers = workers or min(usable_cores(), 16)
    roots = [path if path.is_dir() else path.parent for path in paths]
    assets = Assets(images or roots or [Path()], scratch=out)
    reader = RowReader(TO_TRAIN, columns, optional_pictures=optional_pictures)
    busy = f"Another job is writing {folder}. Wait for it, or choose another --out."
    with exclusive(out / f".{task}.lock", busy), atomic_folder(folder) as partial:
        try:
            with closing(Spool(partial / "rows.sqlite")) as spool:
                dropped = _read_rows(task, read_task(task, sources, assets, split, reader), spool)
                problems = _check_images(task, spool, assets, workers)
                dropped += _report_bad(
                    spool, problems, out / f"{task}-bad-images.csv", skip_bad, assets
                )
                kept = spool.divide_unsplit(lambda: splits_of_pictures(out, task))
                if spool.drop_unusable_aliases():
                    log.warning(
                        "question_id does not tell the rows apart, so their ids are hashes."
                    )
                reading = _reading(task, spool, reader, kept)
                inputs = spool.inputs()
                splits = {}
                for name in SPLITS:
                    written = write_split(
                        partial, task, name, spool.records(name), assets.read, workers, shard_bytes
                    )
                    if written:
                        splits[name] = written
        except sqlite3.OperationalError as error:
            raise OfaxError(f"Cannot write in {out}: {error}. Free some space.") from None
        if not splits:
            raise OfaxError(f"The source holds no usable {task} rows.{abridge(list(dropped))}")
        if lost := [s for s in SPLITS if s not in splits and (folder / f"{s}.index.npy").exists()]:
            log.warning(
                f"{folder} no longer has {' or '.join(lost)}. To keep several splits, give all "
                "their files in one command."
            )
        manifest = write_manifest(partial, task, splits, inputs)
    return Summary(manifest, dropped, reading)


def _reading(task: str, spool: Spool, reader: RowReader, kept_splits: int) -> Reading:
    first_rows = decode_examples(task, {"json": encode_examples(spool.first_rows(SHOWN_ROWS))})
    conflicts, first_conflict = spool.conflicts()
    return Reading(
        columns=reader.used,
        unseen=reader.unused,
        rows=list(map(ShownRow.of, first_rows)),
        without_answer=spool.count_unanswered(),
        conflicts=conflicts,
        first_conflict=first_conflict,
        kept_splits=kept_splits,
    )


def refuse_foreign_files(folder: Path) -> None:
    ours = (MANIFEST, *(f"{split}{tail}" for split in SPLITS for tail in ("-*.tar", ".*.npy")))
    foreign = [path.name for path in folder.glob("*") if not any(map(path.match, ours))]
    if foreign:
        raise OfaxError(
            f"Sharding would replace {folder}, which holds other files than shards. "
            f"Choose another --out.{abridge(sorted(foreign), 3)}"
        )


def _read_rows(task: str, rows: Iterable[Row | Dropped], spool: Spool) -> Counter[str]:
    dropped: Counter[str] = Counter()
    with progress(f"{task}: reading", unit=" rows") as bar:
        for row in rows:
            if isinstance(row, Dropped):
                dropped[row.reason] += 1
            elif reason := spool.add(row):
                dropped[reason] += 1
            bar.update()
    return dropped


def _check_images(task: str, spool: Spool, assets: Assets, workers: int) -> dict[str, str]:
    """What is wrong with each image that cannot be used."""

    def check(name: str) -> Picture | tuple[str, str]:
        try:
            return Picture.of(name, list(map(assets.read, file_names(name))))
        except OfaxError as error:
            return name, str(error)

    problems = []
    with progress(f"{task}: checking", spool.count_images(), unit=" images") as bar:
        for result in ordered_map(check, spool.image_names(), workers, ahead=8 * workers):
            if isinstance(result, Picture):
                spool.add_picture(result)
            else:
                problems.append(result)
            bar.update()
    return dict(problems)


def _report_bad(
    spool: Spool, problems: dict[str, str], path: Path, skip: bool, assets: Assets
) -> Counter[str]:
    if not problems:
        path.unlink(missing_ok=True)
        return Counter()
    rows = [
        (row_id, origin, " | ".join(file_names(image)), problems[image])
        for row_id, image, origin in spool.without_pictures()
    ]
    write_text(path, format_table(["id", "row", "image", "problem"], rows))
    if skip:
        log.warning(
            f"Leaving out {len(rows):,} rows whose image cannot be used. {path} lists them."
        )
        return Counter({"rows whose image is missing or undecodable": len(rows)})
    first_rows = {image: f"{origin}: {problem}" for _, origin, image, problem in reversed(rows)}
    raise OfaxError(
        f"{len(problems):,} images cannot be used, so no shards were written. {path} lists their "
        f"{len(rows):,} rows."
        f"{abridge(sorted(first_rows.values()), 20)}\nThey were sought in "
        f"{', '.join(str(root.absolute()) for root in assets.roots)}. "
        "Restore them, name their folder or zip with --images, or go on without with --skip-bad."
    )
