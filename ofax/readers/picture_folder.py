"""A folder of pictures, as rows that have nothing else."""

import os
from pathlib import Path

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_UNREADABLE = (".heic", ".heif", ".avif", ".dcm")
"""They are listed too, and so are refused by name, and not passed over."""


def picture_rows(folder: Path) -> list[dict[str, str]]:
    """At any depth, in the order of their paths. Hidden files and folders are left out."""
    paths = []
    for root, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name[0] != "."]
        pictures = (name for name in names if name.lower().endswith(_SUFFIXES + _UNREADABLE))
        paths += [Path(root, name).relative_to(folder) for name in pictures if name[0] != "."]
    return [{"image": path.as_posix()} for path in sorted(paths)]
