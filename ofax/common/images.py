"""Image bytes to upright RGB pixels, whatever the file is called."""

import base64
import io
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ofax.errors import OfaxError

MAX_PIXELS = 120_000_000
"""Above a 108-megapixel phone photo; decoding that many takes about 500 MB."""
THUMBNAIL_SIDE = 16
_PREVIEW_SIDE = 1400
_LARGE_PIXELS = 16_000_000
_STRIP_PIXELS = 2_000_000
_PORTABLE_BYTES = 3 << 20
"""In base64, that is under the 5 MB that the strictest hosted service takes."""
_EXACT_BYTES = 512 << 10
"""A drawing or a scan is sent without loss, unless that makes it larger than this."""
_large_picture = threading.RLock()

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


@contextmanager
def large_in_turn(*files: bytes, name: str = "The image") -> Iterator[bool]:
    """Threads take turns with large pictures, so that memory does not grow with their number.

    Says whether these are large. Their pixels should not outlive the block.
    """
    large = count_pixels(files, name) > _LARGE_PIXELS
    with _large_picture if large else nullcontext():
        yield large


def count_pixels(files: Sequence[bytes], name: str = "The image") -> int:
    return sum(math.prod(image_size(data, name)) for data in files)


def check_image(data: bytes, name: str) -> str:
    """Proves that the whole image decodes, and returns the extension that fits its content."""
    with large_in_turn(data, name=name), _opened(data, name) as image, closing(image):
        image.draft(None, (64, 64))  # A JPEG is still read to its end, at an eighth of the size.
        image.load()
        return _extension(image)


class Thumbnail(NamedTuple):
    pixels: bytes
    original_size: tuple[int, int]


def check_and_shrink(data: bytes, name: str) -> tuple[str, Thumbnail]:
    """As `check_image`, and from the same decoding a thumbnail of what a viewer shows."""
    with large_in_turn(data, name=name), _opened(data, name) as image, closing(image):
        extension = _extension(image)
        size = image.size
        _, whole = image.draft(None, (64, 64)) or (None, None)  # Its last pixels may be partial.
        image.load()
        shown = _in_rgb(image)
        small = shown.resize((THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, whole, 4)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        small.info = {}
        small.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(small, in_place=True)
        return extension, Thumbnail(small.tobytes(), size)


def _extension(image: Image.Image) -> str:
    return _EXTENSIONS.get(image.format or "", "jpg")  # Cameras' MPO files are JPEGs.


def image_size(data: bytes | IO[bytes], name: str = "The image") -> tuple[int, int]:
    """The width and height as they are stored, from the header alone."""
    with _opened(data, name) as image:
        return image.size


def upright_size(data: bytes) -> tuple[int, int]:
    """As a viewer shows it."""
    with large_in_turn(data), _opened(data, "The image") as image, closing(image):
        is_turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (image.height, image.width) if is_turned else image.size


def _with_orientation_only(image: Image.Image) -> Image.Image:
    """Pillow writes the other EXIF fields anew when it turns a picture, and fails on odd ones."""
    image.load()
    exif = image.getexif()
    for tag in set(exif) - {ExifTags.Base.Orientation}:
        del exif[tag]
    return image


def _strips(image: Image.Image) -> Iterator[tuple[int, Image.Image]]:
    """Each with its top row. Converting a whole picture at once would hold several copies of it."""
    rows = max(_STRIP_PIXELS // image.width, 1)
    for top in range(0, image.height, rows):
        yield top, image.crop((0, top, image.width, min(top + rows, image.height)))


def _converted(
    image: Image.Image, mode: str, convert: Callable[[Image.Image], Image.Image]
) -> Image.Image:
    result = Image.new(mode, image.size)
    for top, strip in _strips(image):
        result.paste(convert(strip), (0, top))
    return result


def _finite_values(strip: Image.Image) -> "np.ma.MaskedArray[Any, Any]":
    return np.ma.masked_invalid(np.asarray(strip, np.float64))


def _black_and_white(image: Image.Image) -> tuple[float, float]:
    """Deep greys are scaled by their type's range where it has one.

    Signed, 32-bit and float pictures have none, so they are stretched from darkest to brightest,
    unless their values are already those of a picture: from 0 to 1, or to 255.
    """
    if image.mode.startswith("I;16"):
        return 0, 65535
    extremes = []
    for _, strip in _strips(image):
        values = _finite_values(strip)
        if values.count():
            extremes += [values.min(), values.max()]
    low = min(extremes, default=0)
    high = max(extremes, default=0)
    if low < 0 or high > 255:
        return low, high
    return 0, 1 if image.mode == "F" and high <= 1 else 255


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """`convert` would clip deep greys."""
    if not image.mode.startswith(("I", "F")):
        return image
    black, white = _black_and_white(image)

    def scaled(strip: Image.Image) -> Image.Image:
        values = (_finite_values(strip).filled(black) - black) * 255 / (white - black or 1)
        return Image.fromarray(values.astype(np.uint8))

    return _converted(image, "L", scaled)


def _on_white(strip: Image.Image) -> Image.Image:
    white = Image.new("RGBA", strip.size, "white")
    return Image.alpha_composite(white, strip.convert("RGBA")).convert("RGB")


def _in_rgb(image: Image.Image) -> Image.Image:
    image = _in_eight_bits(image)
    if image.has_transparency_data:
        return _converted(image, "RGB", _on_white)
    return image if image.mode == "RGB" else image.convert("RGB")


def decode_image(data: bytes, name: str = "The image") -> Image.Image:
    """The picture as a viewer shows it: turned by its EXIF tag, transparent parts on white."""
    with _opened(data, name) as image:
        ImageOps.exif_transpose(_with_orientation_only(image), in_place=True)
        return _in_rgb(image)


def encode_image(image: Image.Image) -> bytes:
    """Lossless bytes that `decode_image` turns into the same view."""
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    storable = (
        image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else _in_eight_bits(image)
    )
    storable.save(buffer, "PNG", exif=exif, compress_level=1)
    return buffer.getvalue()


def media_type(data: bytes) -> str:
    with _opened(data, "The image") as image:
        return f"image/{'jpeg' if image.format == 'MPO' else str(image.format).lower()}"


def portable(data: bytes, max_pixels: int | None = None) -> bytes:
    """A small JPEG or PNG, in which any other program sees what `decode_image` sees."""
    with _opened(data, "The image") as image:
        is_plain = image.mode == "RGB" and not image.has_transparency_data and not image.getexif()
        fits = len(data) <= _PORTABLE_BYTES and image.width * image.height <= (
            max_pixels or math.inf
        )
        if is_plain and fits and image.format in ("JPEG", "PNG"):
            return data
        is_photo = image.format in ("JPEG", "MPO")
    with large_in_turn(data):
        picture = _within(decode_image(data), max_pixels or MAX_PIXELS)
        if (
            not is_photo
            and len(exact := _saved(picture, "PNG"))
            <= max(len(data), _EXACT_BYTES)
            <= _PORTABLE_BYTES
        ):
            return exact
        while len(jpeg := as_jpeg(picture)) > _PORTABLE_BYTES:
            picture = _within(picture, picture.width * picture.height // 2)
        return jpeg


def _within(image: Image.Image, pixels: int) -> Image.Image:
    scale = math.sqrt(pixels / (image.width * image.height))
    if scale >= 1:
        return image
    width, height = (max(int(side * scale), 1) for side in image.size)
    return image.resize((width, height), Image.Resampling.LANCZOS)


def as_jpeg(image: Image.Image) -> bytes:
    return _saved(image, "JPEG", quality=90)


def _saved(image: Image.Image, form: str, **options: Any) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, form, exif=b"", **options)
    return buffer.getvalue()


def data_url(image: Image.Image, side: int, quality: int = 60) -> str:
    """A small copy, to put in a page."""
    small, buffer = image.copy(), io.BytesIO()
    small.thumbnail((side, side))
    small.save(buffer, "WEBP", quality=quality, method=2, exif=b"")
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()


def preview(data: bytes, name: str = "The image") -> dict[str, Any]:
    """For a page that draws boxes on it, with the sides that they are measured by.

    Browsers turn some pictures by their EXIF tag and others not, and cannot show a TIFF.
    """
    with large_in_turn(data, name=name), closing(decode_image(data, name)) as image:
        address = data_url(image, _PREVIEW_SIDE, quality=85)
        return {"width": image.width, "height": image.height, "preview": address}


def grid_for(count: int) -> tuple[int, int]:
    """The columns and rows in which so many pictures are laid out."""
    columns = max(math.ceil(math.sqrt(count)), 1)
    return columns, max(math.ceil(count / columns), 1)


def side_by_side(files: Sequence[bytes], height: int) -> tuple[Image.Image, float]:
    """For people: one row of pictures, with gaps. Also gives the first one's share of the width."""
    gap = height // 30
    scaled = []
    for image in map(decode_image, files):
        width = round(height * image.width / image.height)
        scaled.append(image.resize((min(max(width, 1), 4 * height), height)))
    canvas = Image.new("RGB", (sum(each.width + gap for each in scaled) - gap, height), "white")
    left = 0
    for image in scaled:
        canvas.paste(image, (left, 0))
        left += image.width + gap
    return canvas, scaled[0].width / canvas.width
