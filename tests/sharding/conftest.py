import io

import numpy as np
import pytest
from PIL import Image

import ofax
from datasets_wds.stream import stream
from ofax.jobs.splits import Selection


def drawn_photo(number, scale=1.0, kind="JPEG"):
    """Smooth and full of tones, as a photo is. Each number gives another."""
    coarse = np.random.default_rng(number).integers(0, 256, (6, 8, 3), np.uint8)
    image = Image.fromarray(coarse).resize((160, 120), Image.Resampling.BICUBIC)
    file = io.BytesIO()
    image.resize((round(160 * scale), round(120 * scale))).save(file, kind)
    return file.getvalue()


@pytest.fixture
def photo():
    return drawn_photo


@pytest.fixture
def row():
    def about(number, scale=1.0, **cells):
        asked = {"question": "Sound?", "answer": "yes", "explanation": "it is whole"}
        return {"image": drawn_photo(number, scale), "number": number, **asked, **cells}

    return about


@pytest.fixture
def shard(tmp_path):
    """Gives each split's examples. The job's own result is `shard.result`."""

    def by_split(source, **options):
        by_split.result = ofax.shard(task="mine", source=source, out=tmp_path / "out", **options)
        by_split.reading = by_split.result.readings["mine"]
        return by_split.stored()

    by_split.stored = lambda: {
        split: list(stream(rows)) for (_, split), rows in Selection(tmp_path / "out").open().items()
    }
    return by_split
