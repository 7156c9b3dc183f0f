"""Raw files to WebDataset tars, in four passes: read the rows, check the images, settle which
rows go in which split, and write.

Nothing is written until every row and image has passed, and the task's folder appears only
when it is whole.
"""

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ofax.common.console import log, progress
from ofax.common.csv_files import format_table
from ofax.common.files import atomic_folder, exclusive, write_text
from ofax.common.images import Thumbnail
from ofax.common.threads import ordered_map, usable_cores
from ofax.errors import OfaxError, abridge
from ofax.readers import PUBLISHED, read_task
from ofax.readers.assets import Assets
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_TRAIN
from ofax.readers.rows import Dropped, Row
from ofax.readers.tables.hugging_face import is_hub_id
from ofax.records import SPLITS
from sharding.earlier import Damaged, Earlier
from sharding.evidence import WITH_BOXES, WITH_MODELS_BOXES, refuse_lacking_phrases, with_evidence
from sharding.manifest import MANIFEST, Manifest, Split, stored_box_format, write_manifest
from sharding.photos import Photos
from sharding.pictures import Picture, file_names
from sharding.reading import Reading, shown_rows
from sharding.remembered import COLUMNS, read_choices, write_choices
from sharding.settling import Decisions, settle
from sharding.sheet import draw_sheet
from sharding.spool import Spool
from sharding.storage import Storage
from sharding.tars import SHARD_BYTES, copy_split, write_split

_UNDECIDED = Decisions()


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
    reader: RowReader | None = None,
    decisions: Decisions = _UNDECIDED,
    workers: int | None = None,
    shard_bytes: int = SHARD_BYTES,
) -> Summary:
    """Writes `out/<task>/`."""
    sources = [source] if isinstance(source, Path) else source
    beside = _folders_of(task, sources)
    assets = Assets(images or beside, scratch=out)
    reader = reader or RowReader(TO_TRAIN)
    workers = workers or min(usable_cores(), 16)
    folder = out / task
    refuse_foreign_files(folder)
    busy = f"Another job is writing {folder}. Wait for it, or choose another --out."
    with ExitStack() as stack:
        stack.enter_context(exclusive(out / f".{task}.lock", busy))
        partial = stack.enter_context(atomic_folder(folder))
        stack.enter_context(_naming_a_full_disk(out))
        spool = stack.enter_context(closing(Spool(partial / "rows.sqlite", task)))
        photos = None if task in PUBLISHED else stack.enter_context(closing(Photos(out)))

        earlier_format = None
        if decisions.add:
            reader.columns.remembered = read_choices(folder)
            earlier_format = stored_box_format(Storage(str(out)), task)
        rows = with_evidence(
            read_task(task, sources, assets, split, reader), assets, earlier_format
        )
        rows_read, dropped = _read_rows(rows, spool)
        problems = _check_images(spool, assets, photos, workers)
        dropped += _report_bad(spool, problems, out / f"{task}-bad-images.csv", skip_bad, assets)
        if not spool.count("rows"):
            raise OfaxError(f"The source holds no usable {task} rows.{abridge(list(dropped))}")
        shown = shown_rows(spool)

        earlier = _load_earlier(out, spool, photos, decisions, workers)
        if photos:
            photos.mark_copies(spool)
        settled = settle(spool, decisions, folder)
        refuse_lacking_phrases(spool)

        def read(name: str) -> bytes:
            return (earlier and earlier.picture(name)) or assets.read(name)

        splits = _copy_unchanged(spool, earlier, partial) if earlier and decisions.add else {}
        for name in (name for name in SPLITS if name not in splits):
            records = spool.records(name)
            if written := write_split(partial, task, name, records, read, workers, shard_bytes):
                splits[name] = written
        in_order = {name: splits[name] for name in SPLITS if name in splits}
        write_choices(partial, reader.columns, adding=decisions.add)
        box_format = earlier_format or reader.box_format or "corners"
        has_boxes = spool.count("rows", f"{WITH_BOXES} OR {WITH_MODELS_BOXES}") > 0
        manifest = write_manifest(
            partial, task, in_order, spool.inputs(), box_format if has_boxes else None
        )
        sheet = draw_sheet(spool, read, out / f"{task}-boxes.html")
        reading = Reading.of(spool, reader, rows_read, shown, settled, sheet)
    return Summary(manifest, dropped + settled.dropped, reading)


def _folders_of(task: str, sources: Sequence[Any]) -> list[Path]:
    paths = [s for s in sources if isinstance(s, Path) and (task in PUBLISHED or not is_hub_id(s))]
    if absent := [path for path in paths if not path.exists()]:
        raise OfaxError(f"There is no {absent[0]}. Give --source the dataset's folder or file.")
    return [path if path.is_dir() else path.parent for path in paths] or [Path()]


@contextmanager
def _naming_a_full_disk(out: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OfaxError(f"Cannot write in {out}: {error}. Free some space.") from None


def _load_earlier(
    out: Path, spool: Spool, photos: Photos | None, decisions: Decisions, workers: int
) -> Earlier | None:
    """Even shards that may go are read, so that their pictures keep their splits."""
    may_go = decisions.replace and not decisions.add
    if not (out / spool.task / MANIFEST).exists() or (may_go and spool.task in PUBLISHED):
        return None
    earlier = Earlier(out, spool.task)
    with suppress(Damaged) if may_go else nullcontext():
        earlier.load(spool, photos, workers)
    return earlier


def _copy_unchanged(spool: Spool, earlier: Earlier, partial: Path) -> dict[str, Split]:
    unchanged = {}
    for name, split in earlier.manifest.splits.items():
        as_before = spool.count("rows", "split = ? AND untouched", name)
        if as_before == split.examples == spool.count("rows", "split = ?", name):
            copy_split(earlier.storage, spool.task, split, partial)
            unchanged[name] = split
    return unchanged


def refuse_foreign_files(folder: Path) -> None:
    ours = (
        MANIFEST,
        COLUMNS,
        *(f"{split}{tail}" for split in SPLITS for tail in ("-*.tar", ".*.npy")),
    )
    foreign = [path.name for path in folder.glob("*") if not any(map(path.match, ours))]
    if foreign:
        raise OfaxError(
            f"Sharding would replace {folder}, which holds other files than shards. "
            f"Choose another --out.{abridge(sorted(foreign), 3)}"
        )


def _read_rows(rows: Iterable[Row | Dropped], spool: Spool) -> tuple[int, Counter[str]]:
    """How many there were, and why any were left out."""
    count = 0
    dropped: Counter[str] = Counter()
    for row in progress(f"{spool.task}: reading", iterable=rows, unit=" rows"):
        count += 1
        if reason := row.reason if isinstance(row, Dropped) else spool.add(row):
            dropped[reason] += 1
    return count, dropped


def _check_images(
    spool: Spool, assets: Assets, photos: Photos | None, workers: int
) -> dict[str, str]:
    """What is wrong with each image that cannot be used."""
    problems = {}

    def check(name: str) -> tuple[Picture, list[Thumbnail]] | None:
        try:
            files = list(map(assets.read, file_names(name)))
            return photos.check(name, files) if photos else (Picture.of(name, files), [])
        except OfaxError as error:
            problems[name] = str(error)
            return None

    results = ordered_map(check, spool.image_names(), workers, ahead=8 * workers)
    label = f"{spool.task}: checking"
    for result in progress(label, spool.count_images(), iterable=results, unit=" images"):
        if result:
            spool.add_picture(result[0])
        if result and photos:
            photos.add(*result)
    return problems


def _report_bad(
    spool: Spool, problems: dict[str, str], path: Path, skip: bool, assets: Assets
) -> Counter[str]:
    if not problems:
        path.unlink(missing_ok=True)
        return Counter()
    rows = [
        (row_id, origin, " | ".join(file_names(image)), problems[image])
        for row_id, image, origin in spool.remove_without_pictures()
    ]
    write_text(path, format_table(["id", "row", "image", "problem"], rows))
    if skip:
        log.info(f"{path} lists the {len(rows):,} rows whose image cannot be used.")
        return Counter({"rows whose image is missing or undecodable": len(rows)})
    first_rows = {image: f"{origin}: {problem}" for _, origin, image, problem in reversed(rows)}
    raise OfaxError(
        f"{len(problems):,} images cannot be used, so no shards were written. {path} lists their "
        f"{len(rows):,} rows."
        f"{abridge(sorted(first_rows.values()), 20)}\nThey were sought in "
        f"{', '.join(str(root.absolute()) for root in assets.roots)}. "
        "Restore them, name their folder or zip with --images, or go on without with --skip-bad."
    )
