"""Which rows judge which, and the order that their judgements give."""

import random
from collections import Counter

import pytest
from PIL import Image

import ofax
from ofax.audits.doubts import is_disputed
from ofax.audits.labels import conclusion, rank, weighed
from ofax.errors import OfaxError
from ofax.jobs.folds import divide
from ofax.jobs.splits import Selection
from ofax.records import Example


def with_copies(folder, photos):
    """Each photo comes in three sizes, with two questions about each."""
    rows = []
    for number in range(photos):
        noise = Image.frombytes("RGB", (6, 6), random.Random(number).randbytes(108))
        for side in (96, 128, 160):
            noise.resize((192, 192)).resize((side, side)).save(folder / f"{number}-{side}.jpg")
            asked = {"image": f"{number}-{side}.jpg", "answer": "yes", "split": "train"}
            rows += [asked | {"question": question} for question in ("Is it?", "Was it?")]
    data = ofax.shard(task="mine", source=rows, images=folder, out=folder / "shards")
    return {"train": Selection(data.folder).open()["mine", "train"]}


def test_copies_of_a_photo_share_a_fold_and_the_folds_are_even(tmp_path):
    members = divide(with_copies(tmp_path, 12), 3)

    placed = {(member.example.file.split("-")[0], member.fold) for member in members}
    assert len(members) == 72 and len(placed) == 12
    assert Counter(fold for _, fold in placed) == {0: 4, 1: 4, 2: 4}


def test_copies_do_not_count_towards_enough_pictures(tmp_path):
    with pytest.raises(OfaxError, match="fewer training pictures than --folds"):
        divide(with_copies(tmp_path, 2), 3)


@pytest.mark.parametrize("is_ahead_in_all", [True, False])
def test_a_question_that_is_only_guessed_does_not_bury_the_finds_of_another(is_ahead_in_all):
    leads = [{"question": "Which side?", "ahead": True}, {"question": "Any?", "ahead": False}]
    guess = {"ahead": is_ahead_in_all, "accuracy": 50, "lead": 20, "questions": leads}
    margins = [("which  side?", 0.9), ("Any?", 0.95), ("Any?", -0.99), ("Which side?", -0.2)]

    doubts = sorted(
        (weighed({"margin": m}, Example("0", "mine", question), guess) for question, m in margins),
        key=rank,
    )

    assert [doubt["margin"] for doubt in doubts] == [-0.2, -0.99, 0.95, 0.9]
    assert list(map(is_disputed, doubts)) == [True, False, False, False]
    said = conclusion(doubts, guess)
    assert "dispute 1 of 4" in said and 'too weak to tell for "Any?"' in said
