"""Data is taken in the forms that people hold it. tests/samples/cases has one folder a case."""

import functools
import json
import re
import shutil

import datasets
import numpy as np
import pandas as pd
import pytest

from datasets_wds.dataset import ShardDataset
from datasets_wds.stream import stream
from ofax.common.csv_files import read_table
from ofax.common.images import decode_image
from ofax.errors import OfaxError
from ofax.readers.fields import RowReader
from ofax.readers.fields.columns import TO_TRAIN
from sharding.settling import Decisions
from sharding.storage import Storage
from sharding.writer import shard_task
from tests.helpers import SAMPLES, ofax

CASES = SAMPLES / "cases"
SAME = CASES / "same-rows"
CLEAN = "16d76bfe4ad05a6099e92d5588eb70edd5e5cbde28b712705f00226f693df34a"
"""What the first release gives clean.csv."""


@pytest.fixture
def shard(tmp_path):
    """Shards a source, and gives its examples in the order of their ids."""

    def examples(source, images=None, conflicts=None, **columns):
        places = [images or source.parent]
        manifest = shard_task(
            "mine",
            [source],
            tmp_path / "out",
            images=places,
            reader=RowReader(TO_TRAIN, columns),
            decisions=Decisions(replace=True, conflicts=conflicts),
        ).manifest
        examples.fingerprint = manifest.fingerprint
        splits = (ShardDataset(Storage(tmp_path / "out"), manifest, s) for s in manifest.splits)
        return sorted((e for split in splits for e in stream(split)), key=lambda e: e.id)

    return examples


@pytest.fixture
def table(tmp_path):
    """Writes rows about a.png as JSON Lines."""

    def write(*rows):
        shutil.copy(CASES / "bool-choice/a.png", tmp_path)
        common = {"image": "a.png", "question": "Which?", "explanation": "so"}
        (tmp_path / "t.jsonl").write_text("\n".join(json.dumps(common | row) for row in rows))
        return tmp_path / "t.jsonl"

    return write


@pytest.mark.parametrize(
    "form",
    [
        "clean.csv",
        "hub",
        "class-labels",
        "class-labels/data",
        "saved",
        "sheet.xlsx",
        "llava",
        "sharegpt",
    ],
)
def test_every_form_of_the_same_rows_has_one_fingerprint(shard, form):
    examples = shard(SAME / form, SAME / "images")

    assert shard.fingerprint == CLEAN
    assert (examples[1].id, examples[1].answers) == ("q1", {"blue": 1})


def test_so_have_rows_in_memory(shard):
    frame = pd.read_csv(SAME / "clean.csv")
    for source in (frame, frame.to_dict("records"), datasets.load_from_disk(str(SAME / "saved"))):
        shard(source, SAME / "images")

        assert shard.fingerprint == CLEAN


def test_columns_of_other_names_are_mapped_and_a_missing_one_is_explained(tmp_path, capsys):
    where = ("--task=mine", "--source", SAME / "other-names.csv", "--out", tmp_path)
    names = ["id=qid", "question=query", "answer=gold", "explanation=solution"]

    def errors(*columns):
        ofax("shard", *where, *(f"--column={column}" for column in columns))
        return "".join(capsys.readouterr())

    assert "no column question, only qid, split, image, query, gold, solution" in errors()
    assert "--column answer=NAME" in errors(*names[:2])
    assert re.search("(?s)model: solution.*give --column explanation=NAME", errors(*names[:3]))
    assert "has no column why" in errors(*names[:3], "explanation=why")
    assert "error" not in errors(*names)
    assert json.loads((tmp_path / "mine/manifest.json").read_text())["fingerprint"] == CLEAN


def test_a_missing_field_is_named_beside_those_that_were_found(shard):
    source = CASES / "image-column/rows.jsonl"

    with pytest.raises(OfaxError, match=r"image is missing.*img_id, question.*--column image="):
        shard(source)
    assert shard(source, image="img_id")[0].file == "a.png"


def test_a_number_is_an_index_or_a_text_and_never_silently_either(shard, table):
    source = CASES / "answer-index/rows.jsonl"

    def answers(source, **columns):
        return sorted(answer for e in shard(source, **columns) for answer in e.answers)

    with pytest.raises(OfaxError, match=r"line 2: .*answer_index=answer or --column answer_text"):
        shard(source)
    assert answers(source, answer_index="answer") == ["0", "1"]
    assert answers(source, answer_text="answer") == ["1", "2"]
    words = {"choices": ["cat", "dog"]}
    assert answers(table(words | {"answer": 1}, words | {"answer": "A", "question": "And?"})) == [
        "cat",
        "dog",
    ]
    with pytest.raises(OfaxError, match=r"line 2: .*could be a choice's index"):
        shard(table(words | {"answer": "1"}, {"choices": ["1", "2"], "answer": "1"}))


def test_truth_values_and_letter_case_find_their_choice(shard, table):
    assert shard(CASES / "bool-choice/rows.jsonl")[0].answers == {"True": 1}
    assert shard(table({"choices": ["CO", "Co"], "answer": "CO"}))[0].answers == {"CO": 1}


def test_a_list_of_numbers_is_not_taken_for_several_answers(shard):
    source = CASES / "bracket-answer/rows.csv"

    with pytest.raises(OfaxError, match="could be one answer or 4 accepted ones"):
        shard(source)
    assert {a for e in shard(source, answer_text="answer") for a in e.answers} == {
        "[4, 4, 12, 16]",
        "[0, 1]",
    }


def test_the_users_ids_and_columns_are_kept_outside_the_fingerprint(shard, table):
    rows = [{"answer": "a", "split": "train"}, {"answer": "b", "split": "train"}]
    shard = functools.partial(shard, conflicts="both")
    plain, fingerprint = shard(table(*rows)), shard.func.fingerprint

    kept = shard(table(*(row | {"question_id": n, "note": [n]} for n, row in enumerate(rows))))
    assert (
        shard.func.fingerprint
        == fingerprint
        == "a7ef190a59fcf577182935d40ab5e2b33398e1d307941530d9d8f8b8d205289b"
    )
    repeated = shard(table(*(row | {"question_id": 1} for row in rows)))

    assert [(e.id, e.file, e.columns["note"]) for e in kept] == [
        ("0", "a.png", [0]),
        ("1", "a.png", [1]),
    ]
    assert [e.id for e in repeated] == [e.id for e in plain]


def test_a_chat_of_several_turns_gives_a_row_for_each(shard, table, tmp_path):
    def chat(name, images, *texts):
        turns = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
        return {"id": name, "images": images, "messages": turns}

    first = [{"type": "image"}, {"type": "text", "text": "What?"}]
    chats = [
        chat("a", ["a.png"], first, "Red, because it is.", "Why?", "Because so"),
        chat("b", [], "Hi", "Hi"),
    ]
    table().write_text("\n".join(map(json.dumps, chats)))
    with pytest.raises(OfaxError, match="line 2: The row has no picture"):
        shard(tmp_path / "t.jsonl")
    table().write_text(json.dumps(chats[0]))

    found = shard(tmp_path / "t.jsonl")

    assert [(e.id, e.context, e.question, *e.answers, e.explanations) for e in found] == [
        ("a#1", "", "What?", "Red", ("it is.",)),
        ("a#2", "User: What?\nAssistant: Red, because it is.", "Why?", "Because so", ()),
    ]


@pytest.mark.parametrize("name", ["s16", "i32", "f32"])
def test_deep_pictures_keep_their_ramp(name):
    found, ramp = (
        np.asarray(decode_image((CASES / f"deep-tiff/{n}.tif").read_bytes()), int)
        for n in (name, "g16")
    )

    assert np.abs(found - ramp).max() <= 1 and (ramp.min(), ramp.max()) == (0, 255)


def test_the_official_a_okvqa_folder_is_read_despite_its_vocabularies(tmp_path):
    source = shutil.copytree(SAMPLES / "aokvqa", tmp_path / "source")
    shutil.copy(source / "aokvqa_v1p0_val.json", source / "aokvqa_v1p0_train.json")
    (source / "aokvqa_v1p0_val.json").unlink()
    (source / "large_vocab_train.csv").write_text("dog\ncat\n")

    manifest = shard_task("aokvqa", source, tmp_path / "out", images=[SAMPLES / "images"]).manifest

    assert list(manifest.splits) == ["train"]


def test_a_nul_in_plain_text_is_no_other_encoding(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,x\0y\n")

    assert list(read_table(tmp_path / "t.csv", {"b": ("b",)})) == [(2, {"b": "x\0y"})]
