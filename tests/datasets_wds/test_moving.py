"""Moved copies: the boxes follow the pixels, and no answer is taught where it may be false."""

from collections import defaultdict

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

import ofax
from datasets_wds.loader import StepLoader
from datasets_wds.moving import Move, extent_of
from datasets_wds.sampler import Draw
from ofax.common.images import decode_image, encode_image
from ofax.records import Example
from tests.helpers import settings
from trainer.data import open_data


def with_a_square(size, box, turned=False):
    image = Image.new("RGB", size, "black")
    image.paste("red", box)
    if turned:
        image = image.transpose(Image.Transpose.ROTATE_90)
        image.getexif()[ExifTags.Base.Orientation] = 6
    return encode_image(image)


@given(st.integers(0, 80), st.integers(0, 40), st.integers(20, 40), st.booleans(), st.text())
def test_a_box_stays_in_the_picture_and_around_its_thing(left, top, side, turned, key):
    box = (left, top, left + side, top + side)
    example = Example(
        "1",
        "mine",
        "Where is square0?",
        (with_a_square((120, 80), box, turned),),
        boxes={"square0": box},
        evidence={"square": [box]},
    )

    moved = Move.keeping(extent_of([example]), key)(example)

    pixels = np.asarray(decode_image(moved.image).convert("L"))
    rows, columns = np.nonzero(pixels > 55)  # Red is 76, and the mean colour at most 13.
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert pixels.shape == (80, 120)
    assert np.abs(np.array(moved.evidence["square"][0]) - seen).max() <= 2
    assert moved.boxes["square0"] == moved.evidence["square"][0]


def test_each_rows_words_weigh_as_without_copies_and_are_never_taught_on_one(tmp_path):
    box = [10, 10, 30, 30]
    asked = {"Where?": {"square": box}, "Any dots?": {}, "Which colour?": None}
    rows = [
        {
            "image": with_a_square((120 + n, 80), tuple(box)),
            "question": question,
            "answer": "so",
            "explanation": "the square is left",
            "evidence": evidence,
            "split": "train",
        }
        for n in range(2)
        for question, evidence in asked.items()
    ]
    ofax.shard(task="mine", source=rows, out=tmp_path, box_format="corners")
    data = open_data(settings(tmp_path, None, task="mine"))
    loader = StepLoader(data.train, data.sampler, None, range(0), 1, 1, moved_copies=3)

    pictures = defaultdict(set)
    for place in range(6):
        own = data.train["mine"][place]
        prompts = [loader.prompt(Draw("mine", place, epoch)) for epoch in range(13)]
        is_moved = [prompt.example.image != own.image for prompt in prompts]
        weights = [prompt.target.words_weight for prompt in prompts]

        assert sum(weights) == 13 and [weight == 0 for weight in weights] == is_moved
        assert not is_moved[0] and sum(is_moved) == (0 if own.evidence is None else 6)
        if own.evidence is not None:
            pictures[own.image].add(tuple(prompt.example.image for prompt in prompts))
    assert [len(set(shared)) for (shared,) in pictures.values()] == [4, 4]
