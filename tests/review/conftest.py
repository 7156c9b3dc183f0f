"""Shards of eight known pictures, and a table as `predict` writes one."""

import csv
import json
import random

import pytest
from PIL import ExifTags, Image

import ofax
from tests.helpers import MARKUP

QUESTION = "Which side?"
SAID = "the spot is on the left"
BOX = [8.0, 8.0, 40.0, 32.0]


def photo(path, number):
    """It is 120 x 80 to a viewer, and is stored on its side."""
    noise = Image.frombytes("RGB", (4, 6), random.Random(number).randbytes(72)).resize((80, 120))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    path.parent.mkdir(exist_ok=True)
    noise.save(path, exif=exif)


@pytest.fixture
def known(tmp_path):
    """Pictures 0 to 3 are in train, 4 and 5 in val, and 6 and 7 in test. 8 to 11 are new."""
    for number in range(12):
        photo(tmp_path / f"photos/{number}.jpg", number)
    rows = [
        {
            "image": f"{number}.jpg",
            "question": QUESTION,
            "choices": ["left", "right"],
            "label": "right",
            "explanation": "the spot is on the right",
            "evidence": {"spot": [70, 10, 20, 20]},
            "split": split,
        }
        for number, split in enumerate(["train"] * 4 + ["val"] * 2 + ["test"] * 2)
    ]
    how = {"images": tmp_path / "photos", "column": {"answer": "label"}, "box_format": "coco"}
    return ofax.shard(task="mine", source=rows, out=tmp_path / "shards", **how).folder


@pytest.fixture
def answers(tmp_path, known):
    def write(numbers, **more):
        rows = [
            {
                "image": f"{number}.jpg",
                "question": QUESTION,
                "choices": json.dumps(["left", "right"]),
                "context": MARKUP,
                "label": "right",
                "predicted_answer": "left",
                "predicted_explanation": SAID,
                "predicted_evidence": json.dumps({"spot": [BOX]}),
                "confidence": 0.5 + place / 100,
            }
            | more
            for place, number in enumerate(numbers)
        ]
        with (tmp_path / "answers.csv").open("w") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows[::-1])
        return tmp_path / "answers.csv"

    return write
