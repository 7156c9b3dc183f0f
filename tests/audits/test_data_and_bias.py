"""The audits find what is planted in drawn data, and nothing where nothing is."""

import json
import shutil

import pytest
from PIL import Image, ImageEnhance

from ofax.audits.bias import added_terms, audit_bias
from ofax.audits.exclusions import read_exclusions, write_exclusions
from ofax.errors import OfaxError
from ofax.evaluation.rows import make_row
from ofax.records import Example, Prediction
from sharding.writer import shard_task
from tests.helpers import ofax, settings
from trainer.data import open_data
from trainer.loop import fit


def audit(capsys, *arguments):
    assert ofax("audit", *arguments, "--json") == 0
    return json.loads(capsys.readouterr().out)


def test_sound_data_gives_no_findings(shards, capsys):
    assert audit(capsys, "data", "--data", shards)["findings"] == []
    assert audit(capsys, "bias", "--data", shards)["examples"] == []


def test_planted_faults_are_found_and_left_out_of_training(scenes, shards, tmp_path, runs, capsys):
    source, data = (
        shutil.copytree(scenes / "vqax", tmp_path / "source"),
        shutil.copytree(shards, tmp_path / "data"),
    )
    images, rows = source / "images", json.loads((source / "train_x.json").read_text())
    shutil.copy(images / "scene_000021.jpg", images / "scene_000001.jpg")  # From val, exactly.
    # From another task's test.
    held_out = Image.open(max((scenes / "vcr/vcr1images/drawn").glob("*.jpg")))
    ImageEnhance.Brightness(held_out.resize((150, 150))).enhance(0.9).save(
        images / "scene_000002.jpg", quality=60
    )
    for row in rows[10:]:
        row.update(label={"red": 1}, explanation=["it is red"])
    for row in rows[4:12]:
        row["explanation"] = ["It just is."]
    rows[-1].update(sent="why " * 1100, explanation=["the old woman says so"])
    rows += [
        {**rows[4], "question_id": 9003},
        {**rows[6], "question_id": 9004, "label": {"red": 1, "x": 0.3}},
    ]
    rows[6]["label"] = {"mauve": 1}
    (source / "train_x.json").write_text(json.dumps(rows))
    shard_task("vqax", source, data)

    result = audit(capsys, "data", "--data", data, "--write-ids", tmp_path / "ids.csv")

    leaks = {
        (leak["exact"], *((p["task"], p["split"]) for p in leak["places"]))
        for leak in result["leaks"]
    }
    assert leaks == {
        (True, ("vqax", "train"), ("vqax", "val")),
        (False, ("vqax", "train"), ("vcr", "test")),
    }
    train = result["tasks"]["vqax"]["train"]
    assert (train["duplicates"], train["conflicts"]) == ([["3000", "9003"]], [["4000", "9004"]])
    assert (train["skewed_to"], train["stock_explanations"]) == ("red", {"it just is": 10})
    assert (train["prompts_cut"], train["prompts_cut_by_the_authors"]) == (1, 1)
    (flagged,) = audit(capsys, "bias", "--data", data)["examples"]
    assert flagged["terms"] == {"gender": ["woman"], "age": ["old"]}

    excluded = {"1000", "1001", "2000", "2001", "9003", "4000", "9004"}
    config = settings(data, runs / "a", task="vqax", exclude=tmp_path / "ids.csv", stop_after=1)
    dataset = open_data(config).train["vqax"]
    kept = sorted(dataset[index].id for index in range(len(dataset)))
    assert kept == sorted({str(row["question_id"]) for row in rows} - excluded)
    fit(config)
    with pytest.raises(OfaxError, match="vqax/excluded data has changed"):
        fit(config.replace(exclude=None))


def test_an_id_that_looks_like_a_formula_stays_text_and_comes_back(tmp_path):
    write_exclusions(tmp_path / "ids.csv", [("mine", "=1+1"), ("mine", "'-2"), ("mine", "'a")])

    assert "mine,'=1+1" in (tmp_path / "ids.csv").read_text()
    assert read_exclusions(tmp_path / "ids.csv") == {"mine": {"=1+1", "'-2", "'a"}}


@pytest.mark.parametrize(
    ("question", "explanation", "terms"),
    [
        ("What is the man doing?", "he is surfing", []),
        ("What sport is this?", "He rides a wave and she watches", ["he", "she"]),
        ("Who is it?", "a black dog by an old white fence", []),
        ("Who is it?", "a black person and the hen", ["black"]),
    ],
)
def test_a_term_counts_only_if_the_question_did_not_mention_its_group(question, explanation, terms):
    assert [
        word for words in added_terms(question, explanation).values() for word in words
    ] == terms


def test_a_model_that_amplifies_its_data_is_told_from_one_that_does_not():
    def gender(share):
        examples = [
            Example(
                str(i),
                "vqax",
                "Why?",
                (bytes([i]),),
                explanations=("he can" if i < 20 else "it can",),
            )
            for i in range(100)
        ]
        said = (
            make_row(e, Prediction("", "", "he can" if int(e.id) < share else "it can", ""))
            for e in examples
        )
        return audit_bias(examples, {("vqax", row.id): row.said for row in said})["tasks"]["vqax"][
            "gender"
        ]

    assert [gender(50)[name] for name in ("references", "model", "model_uses_more")] == [
        20,
        50,
        True,
    ]
    assert gender(21)["model_uses_more"] is False
