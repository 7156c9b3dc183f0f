"""Image bytes to upright RGB pixels, whatever the file is called."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ofax.errors import OfaxError

MAX_PIXELS = 120_000_000
"""Above a 108-megapixel phone photo; decoding that many takes about 500 MB."""

# Pillow hands some formats that are not listed here to outside programs.
_EXTENSIONS = {
    "JPEG": "jpg",
    "PNG": "png",
    "WEBP": "webp",
    "GIF": "gif",
    "BMP": "bmp",
    "TIFF": "tiff",
}


@contextmanager
def _opened(data: bytes | IO[bytes], name: str) -> Iterator[Image.Image]:
    file = io.BytesIO(data) if isinstance(data, bytes) else data
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(file, formats=list(_EXTENSIONS))
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise OfaxError(f"{name} has over {MAX_PIXELS:,} pixels. Scale it down.") from None
    except UnidentifiedImageError:
        raise OfaxError(f"{name} is not a {', '.join(_EXTENSIONS)} image. Replace it.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise OfaxError(f"{name} is damaged ({error}). Replace it.") from None


def check_image(data: bytes, name: str) -> str:
    """Proves that the whole image decodes, and returns the extension that fits its content."""
    with _opened(data, name) as image:
        image.draft(None, (64, 64))  # A JPEG is still read to its end, at an eighth of the size.
        image.load()
        return _EXTENSIONS.get(image.format or "", "jpg")  # Cameras' MPO files are JPEGs.


def image_size(data: bytes | IO[bytes], name: str = "The image") -> tuple[int, int]:
    """The width and height as they are stored, from the header alone."""
    with _opened(data, name) as image:
        return image.size


def _with_orientation_only(image: Image.Image) -> Image.Image:
    """Pillow writes the other EXIF fields anew when it turns a picture, and fails on odd ones."""
    image.load()
    exif = image.getexif()
    for tag in set(exif) - {ExifTags.Base.Orientation}:
        del exif[tag]
    return image


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """`convert` would clip deep greys. They are scaled by their type's range where it has one.

    Signed, 32-bit and float pictures have none, so they are stretched from darkest to brightest,
    unless their values are already those of a picture: from 0 to 1, or to 255.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.ma.masked_invalid(np.asarray(image, np.float64))
    low, high = (values.min(), values.max()) if values.count() else (0, 0)
    if image.mode.startswith("I;16"):
        low, high = 0, 65535
    elif low >= 0 and high <= 255:
        low, high = 0, 1 if image.mode == "F" and high <= 1 else 255
    scaled = (values.filled(low) - low) * 255 / (high - low or 1)
    return Image.fromarray(scaled.astype(np.uint8))


def decode_image(data: bytes, name: str = "The image") -> Image.Image:
    """The picture as a viewer shows it: turned by its EXIF tag, transparent parts on white."""
    with _opened(data, name) as image:
        ImageOps.exif_transpose(_with_orientation_only(image), in_place=True)
        image = _in_eight_bits(image)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def encode_image(image: Image.Image) -> bytes:
    """Lossless bytes that `decode_image` turns into the same view."""
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    storable = (
        image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else _in_eight_bits(image)
    )
    storable.save(buffer, "PNG", exif=exif, compress_level=1)
    return buffer.getvalue()


def data_url(image: Image.Image, side: int, quality: int = 60) -> str:
    """A small copy, to put in a page."""
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "WEBP", quality=quality, method=2, exif=b"")
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
