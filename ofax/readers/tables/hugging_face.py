"""Rows of Hugging Face datasets, of their Parquet files, and of tables in memory."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ofax.common.csv_files import unique_titles
from ofax.errors import OfaxError
from ofax.readers.rows import Fields
from ofax.readers.split_names import split_in_name
from ofax.readers.tables.table import WAY_OUT, Table

_BATCH = 64
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(.+))?")


def is_hub_id(source: Path) -> bool:
    """OWNER/NAME or OWNER/NAME:CONFIG, unless that is more likely a mistyped path."""
    return bool(_HUB_ID.fullmatch(str(source))) and not source.parent.exists()


def is_saved_or_remote(source: Path) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return is_hub_id(source) or any(all((source / n).is_file() for n in names) for names in marks)


def tables(source: Any) -> Iterator[Table]:
    """A dataset's splits, or the one table that is in memory."""
    if isinstance(source, Path):
        name, loaded = str(source), _load(source)
    else:
        name, loaded = f"The {type(source).__name__}", source
    if not isinstance(loaded, Iterable):
        raise OfaxError(f"{name} is no table. Give a DataFrame, a dataset or dictionaries.")
    parts = loaded if isinstance(loaded, Mapping) else {None: loaded}
    for split, part in parts.items():
        origin = f"{name}, split {split}" if split else name
        rows = _rows(part, origin, source)
        if split is None or list(parts) == ["train"]:  # A dataset's only part is called train.
            yield Table(origin, rows)
        elif ours := split_in_name(str(split)):
            yield Table(origin, rows, ours)
        else:
            yield Table(origin, rows, unknown_split=split)


def _load(source: Path) -> Any:
    import datasets

    try:
        if is_hub_id(source) and (match := _HUB_ID.fullmatch(str(source))):
            return datasets.load_dataset(*match.groups())
        if is_saved_or_remote(source):
            return datasets.load_from_disk(str(source))
        return datasets.load_dataset(str(source.absolute()), streaming=True)  # It copies nothing.
    except Exception as error:  # The library raises its HTTP client's and Arrow's as well.
        raise OfaxError(
            f"{source} does not open as a file or as a Hugging Face dataset: {str(error)[:400]}\n"
            "Check the name. Of several configs, choose one as OWNER/NAME:CONFIG, or by its "
            f"folder. {WAY_OUT}"
        ) from None


def _rows(part: Any, origin: str, source: Any) -> Iterator[Fields]:
    if hasattr(part, "with_format"):
        from datasets.table import embed_table_storage

        batches = part.with_format("arrow").iter(_BATCH)
        if not isinstance(source, Path) or is_hub_id(source):  # Its pictures lie in the cache.
            batches = map(embed_table_storage, batches)
        rows = _arrow_rows(batches, part.features)
    elif hasattr(part, "notna"):
        rows = _frame_rows(part)
    else:
        rows = part
    return (Fields(row, f"{origin}, row {number}") for number, row in enumerate(rows, 1))


def _frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    """Column by column, which keeps each value's own type. An empty cell is NaN there."""
    titles = unique_titles(frame.columns)
    columns = [zip(column.array, column.notna(), strict=True) for _, column in frame.items()]
    for cells in zip(*columns, strict=True):
        yield dict(zip(titles, (value if given else None for value, given in cells), strict=True))


def parquet_rows(path: Path) -> Iterator[Fields]:
    import pyarrow
    import pyarrow.parquet

    try:
        file, features = pyarrow.parquet.ParquetFile(path), None
        if b"ClassLabel" in (file.schema_arrow.metadata or {}).get(b"huggingface", b""):
            import datasets

            features = datasets.Features.from_arrow_schema(file.schema_arrow)
        for number, row in enumerate(_arrow_rows(file.iter_batches(_BATCH), features), 1):
            yield Fields(row, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise OfaxError(f"{path} is not a whole Parquet file ({error}). Export it again.") from None


def _arrow_rows(batches: Iterable[Any], features: Mapping[str, Any] | None) -> Iterator[Any]:
    for batch in batches:
        titles = unique_titles(batch.schema.names)
        columns = [
            [
                _label(_short(cell, column.type), (features or {}).get(title))
                for cell in column.to_pylist()
            ]
            for title, column in zip(titles, batch.columns, strict=True)
        ]
        for cells in zip(*columns, strict=True):
            yield dict(zip(titles, cells, strict=True))


def _short(value: Any, kind: Any) -> Any:
    """Arrow widens a short float, so that 0.1 would come out as 0.10000000149011612."""
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_short(item, kind.value_type) for item in value]
    narrow = {"float": np.float32, "halffloat": np.float16}.get(str(kind))
    return narrow(value) if narrow and value is not None else value


def _label(value: Any, feature: Any) -> Any:
    """A class label is stored as its number, and an absent one as -1."""
    if isinstance(value, list):
        return [_label(item, getattr(feature, "feature", None)) for item in value]
    if value is None or not hasattr(feature, "int2str"):
        return value
    return feature.int2str(value) if value >= 0 else None
