"""Sharding rows with several pictures or none, and with a context."""

import json
import random
import re

import pytest

import ofax
from datasets_wds.stream import stream
from ofax.jobs.splits import Selection
from tests import helpers, planted
from tests.helpers import ROOT


@pytest.fixture
def files(tmp_path):
    rng = random.Random(0)
    for number in range(60):
        (tmp_path / f"{number}.png").write_bytes(planted.drawn("red", rng))
    return lambda *numbers: tuple((tmp_path / f"{number}.png").read_bytes() for number in numbers)


@pytest.fixture
def shard(tmp_path, files):
    def by_split(rows, **options):
        data = ofax.shard(
            task="mine", source=rows, images=tmp_path, out=tmp_path / "out", **options
        )
        return {split: list(stream(d)) for (_, split), d in Selection(data).open().items()}

    return by_split


def manifest(folder):
    return json.loads((folder / "out/mine/manifest.json").read_text())


ASKED = {"question": "What?", "answer": "a"}
CHAT = [{"role": "user", "content": "<image><image>What?"}, {"role": "assistant", "content": "a"}]
PARTS = [
    {"type": "image", "image": "2.png"},
    {"type": "image", "image": "1.png"},
    {"text": "What?", "type": "text"},
]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"image": ["2.png", "1.png"], **ASKED}, None),
        ({"images": "['2.png', '1.png']", **ASKED}, None),
        ({"a": "1.png", "b": "2.png", "c": "", **ASKED}, {"image": ["b", "a", "c"]}),
        ({"images": ["2.png", "1.png"], "messages": CHAT}, {"image": "images"}),
        ({"images": ["2.png", "1.png"], "messages": CHAT}, None),
        ({"messages": [{"role": "user", "content": PARTS}, CHAT[1]]}, None),
        ({"messages": [{"role": "user", "content": PARTS}, CHAT[1]]}, {"image": "messages"}),
    ],
)
def test_several_pictures_keep_their_order(shard, files, tmp_path, row, column):
    (example,) = shard([row], column=column)["train"]

    assert (example.pictures, example.question) == (files(2, 1), "What?")
    assert manifest(tmp_path)["format_version"] == 2


def test_a_context_and_an_instruction_are_read_unless_they_are_ignored(shard, tmp_path):
    row = {"id": "a", "image": "1.png", **ASKED}
    shard([row])
    plain = manifest(tmp_path)
    assert plain["format_version"] == 1 and "inputs" not in plain
    more = row | {"context": "Read me.", "instruction": "Be brief."}

    (hidden,) = shard([more], ignore_column=["context", "instruction"])["train"]
    assert manifest(tmp_path)["fingerprint"] == plain["fingerprint"]
    assert hidden.columns == {"context": "Read me.", "instruction": "Be brief."}

    (read,) = shard([more])["train"]
    assert (read.context, read.instruction) == ("Read me.", "Be brief.")
    assert manifest(tmp_path)["format_version"] == 3
    fingerprints = {plain["fingerprint"], manifest(tmp_path)["fingerprint"]}
    for changed in ("context", "instruction"):
        shard([more | {changed: "Other."}])
        fingerprints.add(manifest(tmp_path)["fingerprint"])
    assert len(fingerprints) == 4


@pytest.mark.parametrize(
    "cell",
    ["2.png", "masks/1.PNG", ["2.png"], planted.drawn("red", random.Random(0))],
    ids=lambda cell: type(cell).__name__,
)
def test_a_second_column_of_pictures_is_never_passed_over(shard, cell):
    rows = [{"image": "photos/1.png", "after": cell, **ASKED}]

    with pytest.raises(ofax.OfaxError, match=r'\["image", "after"\].*ignore_column="after"'):
        shard(rows)
    with pytest.raises(ofax.OfaxError, match="There is no column afetr"):
        shard([{"image": "1.png", **ASKED}], ignore_column="afetr")


def test_a_file_of_the_same_name_or_beside_bytes_is_a_second_picture(shard, files, tmp_path):
    (tmp_path / "masks").mkdir()
    (tmp_path / "masks/1.png").write_bytes(*files(2))

    for image in ("1.png", *files(1)):
        with pytest.raises(ofax.OfaxError, match="the column mask holds a picture"):
            shard([{"image": image, "mask": "masks/1.png", **ASKED}])
        assert shard([{"image": image, "path": "1.png", "note": "same as 3.png", **ASKED}])


def test_a_pictures_own_name_or_address_is_no_second_picture(shard):
    row = {"image": "1.png", "path": "C:/photos/1.png", "url": "https://example.org/a.jpg"}

    assert shard([row | ASKED])["train"][0].columns.keys() == {"path", "url"}


def test_a_missing_picture_is_an_error_without_the_flag(shard):
    rows = [{"image": None, **ASKED}, {"image": "1.png", **ASKED}]

    with pytest.raises(ofax.OfaxError, match="`optional_pictures`"):
        shard(rows)
    assert sorted(len(e.pictures) for e in shard(rows, optional_pictures=True)["train"]) == [0, 1]
    with pytest.raises(ofax.OfaxError, match="up to 8 pictures"):
        shard([{"image": [f"{n}.png" for n in range(9)], **ASKED}])


def test_a_picture_that_rows_share_falls_in_one_split_and_stays_there(shard):
    def rows(count):
        chains = [
            {"image": [f"{n}.png", f"{n + 1}.png"], **ASKED} for n in range(count) if n % 3 < 2
        ]
        return chains + [{"image": None, "question": f"{n}?", "answer": "a"} for n in range(count)]

    def places(splits):
        return {
            (key, split)
            for split, examples in splits.items()
            for e in examples
            for key in e.pictures or [e.question]
        }

    first = places(shard(rows(39), optional_pictures=True))
    second = places(shard(rows(57), optional_pictures=True))

    assert len(dict(second)) == len(second) and first < second
    assert {split for key, split in second if isinstance(key, bytes)} == {"train", "val", "test"}


def test_the_manual_takes_scienceqa_to_a_scored_model(tiny_qwen, runs, monkeypatch, capsys):
    rng, problems, pictures = random.Random(0), {}, {}
    for key in range(1, 13):
        split = ("train", "train", "val", "test")[key % 4]
        problems[key] = {
            "question": f"Which is number {key}?",
            "choices": ["1", "0", "2"],
            "answer": 0,
            "hint": "Look closely." * (key % 2),
            "image": "image.png" if key % 3 else None,
            "task": "closed choice",
            "lecture": "",
            "solution": "It comes first.",
            "split": split,
        }
        if key % 3:
            (folder := runs / f"ScienceQA/images/{split}/{key}").mkdir(parents=True)
            pictures[str(key)] = planted.drawn("red", rng)
            (folder / "image.png").write_bytes(pictures[str(key)])
    (runs / "ScienceQA/problems.json").write_text(json.dumps(problems, indent=2))
    section = (ROOT / "docs/data.md").read_text().partition("### ScienceQA")[2].replace("\\\n", "")
    commands = re.findall(r"^    ofax (.*)", section, re.MULTILINE)[:3]
    monkeypatch.chdir(runs)

    for command in commands:
        words = re.sub(r"Qwen/\S+", str(tiny_qwen), command).split()
        quick = {"train": ["--max-new-tokens=4"], "evaluate": ["--metrics"]}.get(words[0], [])
        assert helpers.ofax(*words, *quick) == 0

    assert re.search(r"scienceqa +3 ", capsys.readouterr().out)
    examples = [e for d in Selection("shards").open().values() for e in stream(d)]
    assert {e.id: e.image for e in examples if e.image} == pictures and len(examples) == 12
    assert {next(iter(e.answers)) for e in examples} == {"1"}
    assert {e.context for e in examples} == {"", "Look closely."}
