"""Readers give the right rows, or name the file, row and field that is wrong."""

import copy
import json
import shutil
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ofax.common.text import open_text, read_stored_object
from ofax.errors import OfaxError
from ofax.readers import read_task
from ofax.readers.assets import Assets
from ofax.readers.rows import Dropped
from ofax.records import Example
from tests.helpers import SAMPLES, lines

CSV = (SAMPLES / "evil/esnlive/esnlive_test.csv").read_text()
VQAX = json.loads((SAMPLES / "evil/vqax/train_x.json").read_text())
VCR = lines(SAMPLES / "vcr/val.jsonl")


def read(task, source):
    return list(read_task(task, [source], Assets([SAMPLES / "vcr"])))


def test_vqax_keeps_every_answer_and_reference():
    row = read("vqax", SAMPLES / "evil/vqax")[0]

    assert (row.split, row.image_name) == ("test", "COCO_val2014_000000900005.jpg")
    assert row.example.id == "900005000"
    assert row.example.answers == {"ping pong": 0.9, "table tennis": 1.0}
    assert len(row.example.explanations) == 3


def test_a_question_without_answers_is_dropped_from_train_only(tmp_path):
    for split in ("train", "val"):
        (tmp_path / f"{split}_x.json").write_text(json.dumps([{**VQAX[0], "label": {}}]))

    train, val = read("vqax", tmp_path)

    assert isinstance(train, Dropped)
    assert val.example.answers == {}


def test_esnlive_trusts_the_label_and_not_the_id():
    assert read("esnlive", SAMPLES / "evil/esnlive")[2].example == Example(
        id="9900000001.jpg#2r1n",
        task="esnlive",
        question='The sign says "fresh bread".',
        answers={"entailment": 1.0},
        explanations=('A café sign reading "fresh bread" is in view.',),
    )


def test_vcr_names_objects_by_class_and_keeps_the_boxes_it_mentions():
    example = read("vcr", SAMPLES / "vcr")[1].example

    assert example.question == "Are person1 and person2 strangers ?"
    assert example.boxes == {"person1": (40, 4, 70, 60), "person2": (72, 8, 96, 62)}
    assert (example.canvas, example.answers) == ((96, 64), {"answer1": 1.0})
    assert example.explanations == ("They lean together because they are at ease .",)


def test_vcr_follows_the_split_lists_and_refuses_an_id_in_two(tmp_path):
    for folder in ("vcr", "evil/vcr"):
        shutil.copytree(SAMPLES / folder, tmp_path, dirs_exist_ok=True)

    assert [row.split for row in read("vcr", tmp_path)] == ["train", "train", "val", *["test"] * 3]

    (tmp_path / "vcr_dev_split.json").write_text('[{"question_id": "train-0"}]')
    with pytest.raises(OfaxError, match=r"_split.json, row 1.*train-0.*one split only"):
        read("vcr", tmp_path)
    (tmp_path / "vcr_dev_split.json").write_text('[{"question_id": "train-9"}]')
    with pytest.raises(OfaxError, match=r"(?s)in neither.*train-9"):
        read("vcr", tmp_path)


@pytest.mark.parametrize(
    "saved",
    [
        CSV.encode("utf-8-sig"),
        CSV.encode("utf-16"),
        CSV.encode("utf-16-be"),
        CSV.encode("cp1252"),
        unicodedata.normalize("NFD", CSV).replace("is asleep", "is\xa0asleep").encode(),
        "".join(",".join(line.split(",", 1)[::-1]) + "\n" for line in CSV.splitlines()).encode(),
        CSV.replace("\n", "\r\n").encode(),
        CSV.replace("\n", "\r").encode(),
        CSV.replace(",", ";").replace("working; ", "working, ").encode(),
        CSV.replace("gold_label", "Gold Label").replace("neutral", " Neutral ").encode(),
        ("My export\n\n" + CSV.replace("\n1,", "\n,,,,,\n\n1,")).encode(),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "esnlive_test.csv").write_bytes(saved)

    examples = [row.example for row in read("esnlive", tmp_path)]

    assert examples == [row.example for row in read("esnlive", SAMPLES / "evil/esnlive")]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"neutral", b"unsure", "line 5: gold_label is 'unsure'"),
        (b"The baker is asleep.", b"", "line 3: hypothesis is ''"),
        (b"The baker is asleep.", b"The baker, asleep.", "line 3: 7 cells under a header of 6"),
        (b",Hikers need not be brothers.", b"", "line 5: 5 cells"),
        (b"Two brothers", b'"Two brothers', "line 5: unexpected end"),
        (b"hypothesis", b"claim", "has no column hypothesis"),
        (CSV.partition("\n")[2].encode(), b"", "holds no rows"),
    ],
)
def test_a_bad_row_is_named(tmp_path, old, new, message):
    (tmp_path / "esnlive_test.csv").write_bytes(CSV.encode().replace(old, new))

    with pytest.raises(OfaxError, match=f"esnlive_test.csv.* {message}"):
        read("esnlive", tmp_path)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=8,
)
READ_FIELDS = [("vqax", name) for name in VQAX[0]] + [
    ("vcr", name)
    for name in (
        "objects",
        "question",
        "answer_choices",
        "answer_label",
        "rationale_label",
        "metadata_fn",
    )
]


@given(place=st.sampled_from(READ_FIELDS), value=JSON_VALUES)
def test_any_value_in_a_field_gives_rows_or_names_its_row(tmp_path_factory, place, value):
    (task, name), folder = place, tmp_path_factory.mktemp("mutated")
    rows = copy.deepcopy(VQAX if task == "vqax" else VCR)
    rows[1][name] = value
    if task == "vqax":
        (folder / "val_x.json").write_text(json.dumps(rows))
    else:
        (folder / "val.jsonl").write_text("\n".join(map(json.dumps, rows)))

    try:
        found = read(task, folder)
    except OfaxError as error:
        assert ("val_x.json, row 2" if task == "vqax" else "val.jsonl, line 2") in str(error)
    else:
        assert len(found) == 3


@given(start=st.integers(0, len(CSV)), length=st.integers(0, 6), junk=st.binary(max_size=4))
def test_any_damage_to_a_table_gives_rows_or_our_error(tmp_path_factory, start, length, junk):
    folder, data = tmp_path_factory.mktemp("damaged"), CSV.encode()
    (folder / "esnlive_test.csv").write_bytes(data[:start] + junk + data[start + length :])

    try:
        assert len(read("esnlive", folder)) == 4
    except OfaxError as error:
        assert "esnlive_test.csv" in str(error)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from([*"aéµ°€½😀猫ß“ ,\n", "привет", "QUJDREVG"])), st.booleans())
def test_valid_utf_8_is_never_taken_for_another_encoding(tmp_path_factory, pieces, far_in):
    text, path = "a" * far_in * (2**20 - 1) + "".join(pieces), tmp_path_factory.mktemp("t") / "t"
    path.write_text(text, "utf-8")

    with open_text(path) as file:
        assert file.read() == text


def test_a_file_that_ofax_stored_is_utf_8_or_is_refused(tmp_path):
    (tmp_path / "t").write_bytes('{"task": "caf\u00e9"}'.encode("cp1252"))

    with pytest.raises(OfaxError, match=r"is not all utf-8.* text, as at .*caf\\xe9"):
        read_stored_object(tmp_path / "t")
