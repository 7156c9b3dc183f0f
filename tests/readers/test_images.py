import io
import struct
import zipfile

import numpy as np
import pytest
from PIL import Image

from ofax.common.images import check_image, decode_image, encode_image
from ofax.errors import OfaxError
from ofax.readers.assets import Assets
from tests.helpers import SAMPLES


def saved(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("L", (8, 8), 100), "JPEG"), (100, 100, 100)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGB", (8, 8), (0, 0, 255)).convert("P"), "PNG"), (0, 0, 255)),
        (saved(Image.fromarray(np.full((8, 8), 32896, np.uint16)), "PNG"), (128, 128, 128)),
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
    ],
    ids=["grey", "cmyk", "palette", "16-bit", "transparent"],
)
def test_any_mode_decodes_to_the_colour_that_a_viewer_shows(data, colour):
    assert decode_image(data).getpixel((4, 4)) == pytest.approx(colour, abs=2)


def test_a_rotated_photo_is_turned_upright():
    image, exif = Image.new("RGB", (40, 20)), Image.Exif()
    image.paste((255, 255, 255), (0, 0, 20, 20))
    exif[0x0112] = 6  # The stored left side is the top.

    upright = decode_image(saved(image, "JPEG", exif=exif))

    assert upright.size == (20, 40)
    assert upright.getpixel((10, 5))[0] > 200 > upright.getpixel((10, 35))[0]


def test_a_cut_image_a_text_and_a_bomb_are_refused():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
    cases = {
        "damaged": saved(noise, "JPEG")[:-3000],
        "not a": b"<html>",
        "pixels": saved(Image.new("1", (12_000, 12_000)), "PNG"),
    }
    for message, data in cases.items():
        with pytest.raises(OfaxError, match=f"a.jpg .*{message}"):
            check_image(data, "a.jpg")


def test_a_row_cannot_name_a_file_outside_the_image_folders(tmp_path):
    (tmp_path / "images").mkdir()
    (tmp_path / "secret.jpg").write_bytes(b"x")

    for name in ("../secret.jpg", str(tmp_path / "secret.jpg")):
        with pytest.raises(OfaxError, match=r"is missing|is not in the folders"):
            Assets([tmp_path / "images"]).read(name)


def test_one_name_with_two_contents_is_refused(tmp_path):
    (tmp_path / "99000002.jpg").write_bytes(b"other")

    with pytest.raises(OfaxError, match="differs between"):
        Assets([tmp_path, SAMPLES / "images/flickr30k_kaggle.zip"]).read("99000002.jpg")


def test_an_odd_exif_field_does_not_stop_a_photo_from_being_turned():
    orientation = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + orientation + resolution_as_text + bytes(4)
    data = saved(Image.new("RGB", (40, 20)), "JPEG", exif=exif)

    assert decode_image(data).size == (20, 40)
    assert decode_image(encode_image(Image.open(io.BytesIO(data)))).size == (20, 40)
    assert decode_image(encode_image(decode_image(data))).size == (20, 40)


def test_an_image_is_found_however_its_path_was_written(tmp_path):
    (tmp_path / "thumbs").mkdir()
    (tmp_path / "a.jpg").write_bytes(b"large")
    (tmp_path / "thumbs/a.jpg").write_bytes(b"small")
    with zipfile.ZipFile(tmp_path / "more.zip", "w") as archive:
        archive.writestr("caf__.jpg", b"zipped")
    unflagged = (tmp_path / "more.zip").read_bytes().replace(b"caf__", "caf\u00e9".encode())
    (tmp_path / "more.zip").write_bytes(unflagged)
    names = ("a.jpg", "../old/thumbs/a.jpg", r"C:\Users\me\thumbs\a.jpg", "caf\u00e9.jpg")

    assert list(map(Assets([tmp_path]).read, names)) == [b"large", b"small", b"small", b"zipped"]
    with pytest.raises(OfaxError, match=r"A is missing. Is it a.jpg\?"):
        Assets([tmp_path]).read("A")


def test_looped_links_and_odd_names_hide_no_image(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/back").symlink_to(tmp_path)
    (tmp_path / "itself").symlink_to(tmp_path / "itself")
    names = ["caf\udce9.jpg", "no-ending", "two.dots.jpg"]  # The first is not UTF-8.
    for number, name in enumerate(names):
        (tmp_path / "inner" / name).write_bytes(b"%d" % number)

    assert list(map(Assets([tmp_path]).read, names)) == [b"0", b"1", b"2"]
