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
from ofax.readers.assets import Assets
from ofax.readers.fields.cells import looks_like_list, parse_written, plain_value
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Fields
from ofax.readers.tables.table import Table
from ofax.records import MAX_PICTURES

# How a PNG, JPEG, WebP, GIF, BMP or TIFF begins in base64. A file's name would have a dot.
_BASE64 = re.compile(r"data:|(b['\"])?(iVBOR|[/_]9j[/_]|UklGR|R0lGO|Qk|SUkq|TU0A)[^.]{60,}$")

NAME_SEPARATOR = " | "


@dataclass(frozen=True)
class PictureCell:
    data: bytes | None = None
    name: str = ""
    """The user's name for it. Without `data`, that is the file to read."""


def pictures_in(row: TableRow, *, inline_only: bool = False) -> list[PictureCell]:
    """In their order. With `inline_only`, every text is taken for base64, and never for a path."""
    found = (_picture(value, row, inline_only) for value in _listed(row.get("image")))
    pictures = [picture for picture in found if picture.name or picture.data is not None]
    if len(pictures) > MAX_PICTURES:
        raise OfaxError(
            f"{row.origin}: a row may have up to {MAX_PICTURES} pictures. Leave some out."
        )
    columns = len(row.headers.get("image", ()))
    if 0 < len(pictures) < columns:
        row.note(
            "a blank among pictures",
            f"{row.origin}: only {len(pictures)} of the {columns} picture columns are filled. The "
            "model gets those that are, as its first. Other rows like it are not named.",
        )
    return pictures


def names_of(pictures: Sequence[PictureCell]) -> str:
    """As `Example.file` has them."""
    return (
        NAME_SEPARATOR.join(each.name for each in pictures) if any(p.name for p in pictures) else ""
    )


def _listed(value: Any) -> list[Any]:
    value = plain_value(value)
    if looks_like_list(value) or (isinstance(value, str) and re.match(r"\{['\"]bytes", value)):
        value = parse_written(value) or ([] if re.fullmatch(r"\s*\[\s*\]\s*", value) else value)
    if isinstance(value, list):
        return [each for item in value for each in _listed(item)]
    return [value]


def _picture(value: Any, row: TableRow, inline_only: bool) -> PictureCell:
    name = ""
    if isinstance(value, Mapping) and {"bytes", "path"} & value.keys():  # As datasets hold one.
        name = value.get("path") or ""
        value = value.get("bytes") or name or None
    if value is None:
        return PictureCell()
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
    folder = table.path.parent if table.path else Path()
    if table.in_split_folder and _is_file(folder / name):  # Each split's may have a 1.jpg.
        return f"{folder.name}/{name}"
    if "id" in row.headers and "split" in row.headers:  # As ScienceQA's SPLIT/KEY/image.png.
        in_own_folder = f"{row.one('split')}/{row.one('id')}/{name}"
        if assets.allow_if_near_a_root(in_own_folder, unless=name):
            return in_own_folder
    path = Path(os.path.expanduser(unquote(name[7:]) if name.startswith("file://") else name))  # noqa: PTH111
    if (path.is_absolute() or ".." in path.parts) and _is_file(folder / path):
        assets.allow(name, folder / path)
    return name


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  Path.is_file raises for a name that is too long.
