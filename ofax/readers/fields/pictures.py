"""A row's picture: the bytes that its cell holds, or the file that it names."""

import base64
import binascii
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from PIL import Image

from ofax.common.images import encode_image
from ofax.errors import OfaxError
from ofax.readers.assets import NO_PICTURE, Assets
from ofax.readers.fields.cells import looks_like_list, parse_written
from ofax.readers.fields.row import TableRow
from ofax.readers.rows import Fields
from ofax.readers.tables.table import Table

# How a PNG, JPEG, WebP, GIF, BMP or TIFF begins in base64. A file's name would have a dot.
_BASE64 = re.compile(r"data:|(b['\"])?(iVBOR|[/_]9j[/_]|UklGR|R0lGO|Qk|SUkq|TU0A)[^.]{60,}$")


@dataclass(frozen=True)
class PictureCell:
    data: bytes | None = None
    name: str = ""
    """The user's name for it. Without `data`, that is the file to read."""


def picture_in(row: TableRow, *, inline_only: bool = False) -> PictureCell:
    """With `inline_only`, every text is taken for base64, and never for a path."""
    value, name = row.get("image"), ""
    if looks_like_list(value) or (isinstance(value, str) and re.match(r"\{['\"]bytes", value)):
        value = parse_written(value) or value  # As pandas writes a dataset's cell.
    if isinstance(value, list) and len(value) <= 1:
        value = value[0] if value else None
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
        row.refuse("image", "one picture: a path, a file's bytes, base64 or a Pillow image")
    return PictureCell(name=Fields({"image": os.fspath(value)}, row.origin).text("image"))


def from_base64(text: bytes) -> bytes | None:
    encoded = re.sub(rb"^data:[^,]*,|^b['\"]|['\"]$", b"", text.strip())
    try:
        return base64.b64decode(b"".join(encoded.split()), altchars=b"-_", validate=True)
    except binascii.Error:
        return None


def asset_name(picture: PictureCell, table: Table, assets: Assets) -> str:
    """The name under which `assets` reads the picture. A row's hashed id depends on it."""
    if picture.data is not None:
        return assets.keep(picture.data)
    name = picture.name
    if not name:
        return NO_PICTURE
    folder = table.path.parent if table.path else Path()
    if table.in_split_folder and _is_file(folder / name):  # Each split's may have a 1.jpg.
        return f"{folder.name}/{name}"
    path = Path(os.path.expanduser(unquote(name[7:]) if name.startswith("file://") else name))  # noqa: PTH111
    if (path.is_absolute() or ".." in path.parts) and _is_file(folder / path):
        assets.allow(name, folder / path)
    return name


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  Path.is_file raises for a name that is too long.
