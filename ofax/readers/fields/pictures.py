"""A row's pictures: the bytes that its cells hold, or the files that they name."""

import base64
import binascii
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from PIL import Image

from ofax.common.images import encode_image
from ofax.errors import OfaxError
from ofax.readers.assets import INLINE, Assets
from ofax.readers.fields.cells import looks_like_list, parse_written, plain_value
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Fields
from ofax.readers.tables.table import Table
from ofax.records import MAX_PICTURES

# How a PNG, JPEG, WebP, GIF, BMP or TIFF begins in base64. A file's name would have a dot.
_BASE64 = re.compile(r"data:|(b['\"])?(iVBOR|[/_]9j[/_]|UklGR|R0lGO|Qk|SUkq|TU0A)[^.]{60,}$")
_PICTURE_DATA = re.compile(r"data:image/|(iVBOR|[/_]9j[/_]|UklGR|R0lGO|SUkq|TU0A)[^. ]{60}")
_PICTURE_FILE = re.compile(r"(?!https?://).{1,1000}\.(jpe?g|png|webp|gif|bmp|tiff?)", re.IGNORECASE)
_LABEL_STUDIO = re.compile(r"(?:https?://[^/]+)?/data/(?:local-files/?\?d=|(?=upload/))/?(.+)")

NAME_SEPARATOR = " | "


@dataclass(frozen=True)
class PictureCell:
    data: bytes | None = None
    name: str = ""
    """The user's name for it. Without `data`, that is the file to read."""


def pictures_in(row: TableRow, *, inline_only: bool = False) -> list[PictureCell]:
    """In their order. With `inline_only`, every text is taken for base64, and never for a path."""
    values = listed_pictures(row.get("image"))
    while values and values[-1] is None:
        values.pop()
    if len(values) > MAX_PICTURES:
        raise OfaxError(
            f"{row.origin}: a row may have up to {MAX_PICTURES} pictures. Leave some out."
        )
    if any(value is None for value in values):
        raise OfaxError(
            f"{row.origin}: a picture is blank before one that is filled, which would take its "
            "place. Fill it in, or take the row out."
        )
    return [_picture(value, row, inline_only) for value in values]


def refuse_other_pictures(row: TableRow, own: Sequence[str], assets: Assets) -> None:
    """Only the user knows if the model is to see them, as it must a reference and never a mask.

    `own` are the names under which `assets` has the row's pictures.
    """
    taken = {*row.ignored, *(name for names in row.headers.values() for name in names)}
    others = [
        name
        for name, cell in row.raw.values.items()
        if name not in taken
        and any(_is_another_picture(value, own, assets) for value in listed_pictures(cell))
    ]
    if others:
        in_order = [*row.headers.get("image", ()), *others]
        flags = " ".join(f"--column image={name}" for name in in_order)
        raise OfaxError(
            f"{row.origin}: the column {others[0]} holds a picture that the model would not see. "
            f"To show it, give {flags}. To hide it, give --ignore-column {others[0]}."
        )


def _is_another_picture(value: Any, own: Sequence[str], assets: Assets) -> bool:
    if isinstance(value, Mapping) and {"bytes", "path"} <= value.keys():
        value = value["bytes"] or value["path"]
    if isinstance(value, bytes):
        value = base64.b64encode(value[:60]).decode()
    if not isinstance(value, str | os.PathLike):
        return isinstance(value, Image.Image)
    text = os.fspath(value).strip()
    if _PICTURE_DATA.match(text):
        return True
    if text in own or not _PICTURE_FILE.fullmatch(text):
        return False
    try:
        return assets.read(text) not in map(assets.read, own)
    except OfaxError:  # It may be a remark, or where the row's own picture once lay.
        is_own = (name.startswith(INLINE) or _base_name(name) == _base_name(text) for name in own)
        return " " not in text and not any(is_own)


def _base_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def names_of(pictures: Sequence[PictureCell]) -> str:
    """As `Example.file` has them."""
    return (
        NAME_SEPARATOR.join(each.name for each in pictures) if any(p.name for p in pictures) else ""
    )


def listed_pictures(value: Any) -> list[Any]:
    value = plain_value(value)
    if looks_like_list(value) or (isinstance(value, str) and re.match(r"\{['\"]bytes", value)):
        value = parse_written(value) or ([] if re.fullmatch(r"\s*\[\s*\]\s*", value) else value)
    if isinstance(value, list):
        return [each for item in value for each in listed_pictures(item)]
    if isinstance(value, Mapping) and {"bytes", "path"} & value.keys() and not any(value.values()):
        return [None]
    return [value]


def _picture(value: Any, row: TableRow, inline_only: bool) -> PictureCell:
    name = ""
    if isinstance(value, Mapping) and {"bytes", "path"} & value.keys():  # As datasets hold one.
        name = value.get("path") or ""
        value = value.get("bytes") or name or None
    if isinstance(value, Image.Image):
        return PictureCell(encode_image(value), name)
    if isinstance(value, bytes):
        return PictureCell(from_base64(value) or value if inline_only else value, name)
    if isinstance(value, str) and (inline_only or _BASE64.match(value.strip())):
        if data := from_base64(value.encode(errors="replace")):
            return PictureCell(data, name)
        raise OfaxError(f"{row.origin}: the image is not base64. Give the file's bytes in base64.")
    if inline_only or not isinstance(value, str | os.PathLike):
        row.refuse("image", "a path, a file's bytes, base64 or a Pillow image, or a list of those")
    return PictureCell(name=Fields({"image": os.fspath(value)}, row.origin).text("image"))


def from_base64(text: bytes) -> bytes | None:
    encoded = re.sub(rb"^data:[^,]*,|^b['\"]|['\"]$", b"", text.strip())
    try:
        return base64.b64decode(b"".join(encoded.split()), altchars=b"-_", validate=True)
    except binascii.Error:
        return None


def asset_names(
    row: TableRow, pictures: Sequence[PictureCell], table: Table, assets: Assets
) -> list[str]:
    """The names under which `assets` reads the pictures. A row's hashed id depends on them."""
    return [_asset_name(row, picture, table, assets) for picture in pictures]


def _asset_name(row: TableRow, picture: PictureCell, table: Table, assets: Assets) -> str:
    if picture.data is not None:
        return assets.keep(picture.data)
    name = picture.name
    if (exported := _LABEL_STUDIO.fullmatch(name)) and not _is_file(Path(name)):
        return "/".join(unquote(exported[1]).split("/")[-2:])  # Its root lay on another computer.
    folder = table.path.parent if table.path else Path()
    if table.in_split_folder and _is_file(folder / name):  # Each split's may have a 1.jpg.
        return f"{folder.name}/{name}"
    if "id" in row.headers and "split" in row.headers:  # As ScienceQA's SPLIT/KEY/image.png.
        in_own_folder = f"{row.one('split')}/{row.one('id')}/{name}"
        if assets.allow_if_near_a_root(in_own_folder, unless=name):
            return in_own_folder
    path = Path(os.path.expanduser(unquote(name[7:]) if name.startswith("file://") else name))  # noqa: PTH111
    is_exact = path.is_absolute() or ".." in path.parts or row.is_reviewed
    if is_exact and _is_file(folder / path):
        assets.allow(name, folder / path)
    return name


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  Path.is_file raises for a name that is too long.
