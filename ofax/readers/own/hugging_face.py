"""Rows of Hugging Face datasets, of their Parquet files, and of tables in memory."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ofax.errors import OfaxError
from ofax.readers.rows import Fields

_BATCH = 64
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?::(.+))?")


def is_hub_id(source: Path) -> bool:
    """OWNER/NAME or OWNER/NAME:CONFIG, unless that is more likely a mistyped path."""
    return bool(_HUB_ID.fullmatch(str(source))) and not source.parent.exists()


def is_saved_or_remote(source: Path) -> bool:
    marks = (["dataset_dict.json"], ["state.json", "dataset_info.json"])
    return is_hub_id(source) or any(all((source / n).is_file() for n in names) for names in marks)


def splits(source: Any) -> Iterator[tuple[str, str | None, Iterator[Fields]]]:
    """Each part's name, its split if that is known, and its rows."""
    if isinstance(source, Path):
        name, loaded = str(source), _load(source)
    else:
        name, loaded = f"The {type(source).__name__}", source
    parts = loaded if isinstance(loaded, Mapping) else {None: loaded}
    for split, part in parts.items():
        origin = f"{name}, split {split}" if split else name
        # A dataset with one part calls it train, though it is all that there is.
        yield origin, None if list(parts) == ["train"] else split, _rows(part, origin, source)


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
            "Check the name. Of several configs, choose one as OWNER/NAME:CONFIG, or by its folder."
        ) from None


def _rows(part: Any, origin: str, source: Any) -> Iterator[Fields]:
    if hasattr(part, "with_format"):
        from datasets.table import embed_table_storage

        batches = part.with_format("arrow").iter(_BATCH)
        if not isinstance(source, Path) or is_hub_id(source):  # Its pictures lie in the cache.
            batches = map(embed_table_storage, batches)
        rows = _arrow_rows(batches, part.features)
    elif hasattr(part, "notna"):  # A DataFrame, in which an empty cell is NaN.
        rows = part.astype(object).where(part.notna(), None).to_dict("records")
        rows = ({k: v.tolist() if hasattr(v, "tolist") else v for k, v in r.items()} for r in rows)
    else:
        rows = part
    return (Fields(row, f"{origin}, row {number}") for number, row in enumerate(rows, 1))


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
        for row in batch.to_pylist():
            yield {name: _label(value, (features or {}).get(name)) for name, value in row.items()}


def _label(value: Any, feature: Any) -> Any:
    """A class label is stored as its number, and an absent one as -1."""
    if isinstance(value, list):
        return [_label(item, getattr(feature, "feature", None)) for item in value]
    if value is None or not hasattr(feature, "int2str"):
        return value
    return feature.int2str(value) if value >= 0 else None
