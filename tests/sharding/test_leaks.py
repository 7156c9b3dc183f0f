"""Nothing that is held out is trained on, and scores say if splits share pictures."""

import io
import json
import random

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageEnhance

import ofax
from ofax.evaluation.predictions import write_predictions
from ofax.evaluation.rows import make_row
from ofax.readers.split_names import splits_in_names
from ofax.records import Prediction
from tests import helpers

CASES = helpers.SAMPLES / "cases"


def numbers(examples):
    return {example.columns["number"] for example in examples}


def sizes(splits):
    return [len(examples) for examples in splits.values()]


def saved(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned_by_its_tag(image):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(image.rotate(90, expand=True), exif=exif)


COPIES = {
    "half": lambda image: saved(image.reduce(2)),
    "squeezed": lambda image: saved(image.resize((224, 224)), "PNG"),
    "compressed": lambda image: saved(image, quality=25),
    "webp": lambda image: saved(image, "WEBP"),
    "darker": lambda image: saved(ImageEnhance.Brightness(image).enhance(0.8)),
    "turned": turned_by_its_tag,
}


@pytest.mark.parametrize("way", COPIES)
def test_copies_of_a_photo_fall_in_one_split(shard, row, way):
    rows = [row(number) for number in range(40)]
    rows += [each | {"image": COPIES[way](Image.open(io.BytesIO(each["image"])))} for each in rows]

    splits = shard(rows)

    assert sizes(splits) == [64, 8, 8]
    assert [len(numbers(examples)) for examples in splits.values()] == [32, 4, 4]


def test_real_photos_at_half_size_fall_with_their_originals(shard, sample):
    files = sorted((sample / "data/cells/images").iterdir())
    rows = [{"image": f, "number": f.name[:-4], "question": "Which?", "answer": "a"} for f in files]
    assert sizes(shard(rows)) == [233, 29, 29] and not shard.reading.shared_pictures
    halves = [each | {"image": COPIES["half"](Image.open(each["image"]))} for each in rows]

    splits = shard(rows + halves)

    assert [len(numbers(examples)) for examples in splits.values()] == [233, 29, 29]


def test_a_fixed_cameras_pictures_are_no_copies(shard, photo):
    bench = np.asarray(Image.open(io.BytesIO(photo(0))), float)
    rng = np.random.default_rng(0)
    rows = []
    for number in range(200):
        image = Image.fromarray((bench + rng.normal(0, 4, bench.shape)).clip(0, 255).astype("u1"))
        if number % 2:
            ImageDraw.Draw(image).circle(rng.integers(10, 110, 2).tolist(), 4, "black")
        rows.append({"image": saved(image), "question": "Sound?", "answer": str(number % 2)})

    assert sizes(shard(rows)) == [160, 20, 20]


def test_rows_that_stand_in_two_splits_stay_in_the_more_held_out(shard, row):
    train = [row(n, split="train") for n in range(10)]
    val = [row(n, split="val") for n in (0, 4, 20)]
    test = [row(n, split="test") for n in (0, 1, 30)] + [row(2, 0.5, split="test")]

    splits = shard(train + val + test)

    assert list(map(numbers, splits.values())) == [{3, 5, 6, 7, 8, 9}, {4, 20}, {0, 1, 2, 30}]
    assert shard.result.dropped["mine"] == {
        "train rows that also stand in test": 3,
        "val rows that also stand in test": 1,
        "train rows that also stand in val": 1,
    }
    assert not shard.reading.shared_pictures


def test_pictures_of_one_size_that_only_look_alike_all_stay(shard, row):
    def with_small_print(number, split):
        image = Image.open(io.BytesIO(row(number)["image"]))
        ImageDraw.Draw(image).point((80, 60), "black" if split == "test" else "white")
        return row(number, split=split, image=saved(image))

    splits = shard([with_small_print(n, split) for n in range(5) for split in ("train", "test")])

    assert sizes(splits) == [5, 5] and shard.reading.shared_pictures == {"test": 5}


def test_every_table_of_scores_says_how_many_pictures_are_in_train(shard, row, tmp_path, capsys):
    rows = [row(n, split="train") for n in range(5)]
    rows += [
        row(n, s, split="test", question=q) for n, s in ((0, 1), (1, 0.5), (9, 1)) for q in "AB"
    ]
    test = shard(rows)["test"]
    assert shard.reading.shared_pictures == {"test": 2}
    for name, answer in (("a", "yes"), ("b", "no")):
        said = Prediction("", answer, "it is", "")
        write_predictions(tmp_path / f"{name}.jsonl", [make_row(e, said) for e in test])
    bare = [{"id": e.id, "answer": "yes"} for e in test]
    (tmp_path / "bare.json").write_text(json.dumps(bare))
    first, second = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    capsys.readouterr()

    for command in (
        ["score", first],
        ["score", tmp_path / "bare.json", "--data", tmp_path / "out"],
        ["compare", first, second],
        ["table", f"a={first}", f"b={second}"],
    ):
        for form in ("text", "markdown", "latex"):
            assert helpers.ofax(*command, "--format", form, "--metrics") == 0
            assert "2 of these mine pictures are also in train" in capsys.readouterr().out
    assert ofax.score(first, metrics=[])["tasks"]["mine"]["pictures_in_train"] == 2


def test_one_reference_picture_links_nothing_and_is_audited_once(shard, row, photo, tmp_path):
    splits = shard([row(n, image=[photo(99), photo(n)]) for n in range(40)])

    assert sizes(splits) == [32, 4, 4] and not shard.reading.shared_pictures
    findings = ofax.audit("data", data=tmp_path / "out")["findings"]
    assert sum("share 1 picture(s)" in finding for finding in findings) == 3


def test_rows_that_are_all_linked_stop_the_command(shard, row, photo):
    with pytest.raises(ofax.OfaxError, match="none can be held out"):
        shard([row(n, image=[photo(n), photo(n + 1)]) for n in range(30)])


def test_a_chats_turns_fall_in_one_split(shard, photo):
    turns = [{"role": "user", "content": "<image>Which?"}, {"role": "assistant", "content": "a"}]
    chats = [
        {"images": [photo(n), photo(n + 50)], "messages": 2 * turns, "number": n} for n in range(20)
    ]

    assert [len(numbers(examples)) for examples in shard(chats).values()] == [16, 2, 2]


def test_trainset_and_testset_keep_their_splits(shard):
    splits = shard(CASES / "trainset-names")

    assert {name: {e.columns["qid"] for e in rows} for name, rows in splits.items()} == {
        "train": set(range(8)),
        "test": {8, 9, 10, 11},
    }


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("TrainData TestData DevSet", "train test val"),
        ("vqaTrain vqaTest", "train test"),
        ("mytrain mytest myval", "train test val"),
        ("training_set holdout eval", "train test val"),
        ("train2014 TESTSET", "train test"),
        ("trainval test", "- test"),
        ("constraints attestation strain interval", "- - - -"),
        ("latest evaluation", "- -"),
    ],
)
def test_a_name_gives_its_split_however_it_is_spelt(names, splits):
    assert [split or "-" for split in splits_in_names(names.split())] == splits.split()


def test_splits_that_are_named_in_another_way_stop_the_command(shard, row, tmp_path):
    rows = [row(n, subset=random.Random(n).choice(["train", "Test"])) for n in range(10)]
    with pytest.raises(
        ofax.OfaxError, match=r"the column subset names splits.*\"split\": \"subset"
    ):
        shard(rows)
    assert sizes(shard(rows, ignore_column="subset")) == [8, 1, 1]

    for name in ("train", "public"):
        (tmp_path / f"{name}.csv").write_text(f"image,question,answer\n0.png,{name}?,a")
    with pytest.raises(ofax.OfaxError, match=r"the name of .*public\.csv gives none"):
        shard([tmp_path / "train.csv", tmp_path / "public.csv"], images=CASES / "multi-select")


def test_a_users_test_split_gets_no_drawn_rows(shard, row, tmp_path):
    for name, count in (("rest", range(30)), ("test", range(30, 32))):
        for n in count:
            (tmp_path / f"{n}.jpg").write_bytes(row(n)["image"])
        lines = (f"{n}.jpg,Sound?,yes" for n in count)
        (tmp_path / f"{name}.csv").write_text("\n".join(["image,question,answer", *lines]))

    assert sizes(shard([tmp_path / "rest.csv", tmp_path / "test.csv"])) == [27, 3, 2]
