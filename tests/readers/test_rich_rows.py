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
        ({"a": "1.png", "b": "2.png", "c": "", **ASKED}, {"image": ["b", "c", "a"]}),
        ({"images": ["2.png", "1.png"], "messages": CHAT}, {"image": "images"}),
        ({"messages": [{"role": "user", "content": PARTS}, CHAT[1]]}, {"image": "messages"}),
    ],
)
def test_several_pictures_keep_their_order(shard, files, tmp_path, row, column):
    (example,) = shard([row], column=column)["train"]

    assert (example.pictures, example.question) == (files(2, 1), "What?")
    assert manifest(tmp_path)["format_version"] == 2


def test_what_shards_without_a_flag_stays_as_it_was_and_the_flag_is_named(shard, tmp_path):
    shard([{"image": "1.png", **ASKED}])
    plain = manifest(tmp_path)
    extra = [{"image": "1.png", "image_after": "2.png", "context": "Read me.", **ASKED}]

    rows = [*extra, {"images": ["1.png", "2.png"], "messages": CHAT}]

    told = ofax.shard(task="mine", source=rows, images=tmp_path, out=tmp_path / "out").describe()

    assert manifest(tmp_path)["fingerprint"] == plain["fingerprint"] and "inputs" not in plain
    assert manifest(tmp_path)["format_version"] == 1
    for flag in ("--column context=context", "--column image=image_after", "--column image=images"):
        assert flag in told
    shard([extra[0] | {"id": plain["task"]}], column={"context": "context"})
    with_context = manifest(tmp_path)["fingerprint"]
    shard([extra[0] | {"id": plain["task"], "context": "Other."}], column={"context": "context"})
    assert manifest(tmp_path)["fingerprint"] != with_context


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
