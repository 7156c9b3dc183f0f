"""Other programs' result files, and comparing two systems."""

import json

import pytest

from ofax.evaluation.predictions import write_predictions
from ofax.evaluation.reading import read_results
from ofax.jobs.splits import Selection
from sharding.writer import shard_task
from tests.helpers import SAMPLES, ofax, scored_row

RESULTS = SAMPLES / "results"
QUICK = ("--protocol", "paper", "--metrics", "rouge_l", "--json")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for task in ("vqax", "esnlive"):
        shard_task(task, SAMPLES / "evil" / task, folder, images=[SAMPLES / "images"])
    return folder


def figures(capsys, *arguments):
    assert ofax("score", *arguments, *QUICK) == 0
    (result,) = json.loads(capsys.readouterr().out)["tasks"].values()
    return result["accuracy"], result["filtered"]["rouge_l"], result["unfiltered"]["rouge_l"]


def test_each_format_gives_what_it_can_and_withholds_the_rest(data, tmp_path, capsys):
    accuracy, filtered, unfiltered = figures(
        capsys, RESULTS / "unf_captions_full.json", "--data", data
    )
    only_right = json.loads((RESULTS / "unf_captions_exp.json").read_text())[:2]
    (tmp_path / "filtered.json").write_text(json.dumps(only_right))

    assert accuracy == pytest.approx(190 / 3) and filtered != unfiltered
    assert figures(capsys, RESULTS / "unf_captions_exp.json", "--data", data) == (
        None,
        None,
        unfiltered,
    )
    assert figures(capsys, tmp_path / "filtered.json", "--data", data) == (None, filtered, None)
    assert figures(capsys, RESULTS / "evil_gen_test.json") == (accuracy, filtered, None)


def test_the_authors_outputs_lose_the_word_because_and_no_letters(data):
    rows = Selection(data).results(RESULTS / "ofax_test_predict.json").rows

    assert [(row.said.answer, row.said.explanation, row.credit) for row in rows] == [
        ("entailment", "baking is a job", 1),
        ("contradiction", "a sleeper cannot knead", 1),
        ("neutral", "", 0),
        ("neutral", "each hiker could be a friend", 1),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text + text.splitlines()[0], "line 4: the id 900005000 is also at"),
        (lambda text: text.replace('"answer": "no"', '"answer": null'), "line 2: answer is None"),
        (lambda text: text[:-20], "line 3, column"),
        (lambda text: "", "holds no predictions"),
        (lambda _: (RESULTS / "unf_captions_full.json").read_text(), "Give --data"),
        (lambda _: (RESULTS / "vqaX_test_annot_exp.json").read_text(), "not a results file"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, capsys, change, message):
    (tmp_path / "p.jsonl").write_text(change((RESULTS / "predictions.jsonl").read_text()))

    assert ofax("score", tmp_path / "p.jsonl", *QUICK) == 1

    assert message in capsys.readouterr().err


def test_a_file_saved_by_windows_reads_the_same(tmp_path):
    text = (RESULTS / "predictions.jsonl").read_text().replace("\n", "\r\n\r\n")
    (tmp_path / "p.jsonl").write_bytes(text.encode("utf-16"))

    assert read_results(tmp_path / "p.jsonl") == read_results(RESULTS / "predictions.jsonl")


def system(folder, right, explanation, protocol="paper", gold="a", count=100):
    rows = [
        scored_row(str(i), "vcr", "ab"[i >= right], explanation, {gold: 1}, ("x y",))
        for i in range(count)
    ]
    write_predictions(folder / "predictions.jsonl", rows)
    (folder / "scores.json").write_text(json.dumps({"protocol": protocol, "format_version": 1}))
    return folder


def test_differences_are_paired(tmp_path, capsys):
    first, second = system(tmp_path / "a", 50, "x y"), system(tmp_path / "b", 56, "x z")

    assert ofax("compare", first, second, *QUICK) == 0

    result = json.loads(capsys.readouterr().out)
    vcr = result["tasks"]["vcr"]
    assert (vcr["accuracy"]["difference"], vcr["rows_both_right"]) == (pytest.approx(6), 50)
    # Six rows in a hundred differ: 2 to 11, where unpaired samples would give about -8 to 20.
    assert vcr["accuracy"]["interval"] == pytest.approx([2, 11], abs=1.01)
    assert vcr["both_right"]["rouge_l"]["difference"] == pytest.approx(-50)
    assert vcr["both_right"]["rouge_l"]["interval"] is None  # Every row differs alike.
    assert result["warnings"] == []


def test_only_common_rows_are_compared_and_never_under_two_keys(tmp_path, capsys):
    first = system(tmp_path / "a", 50, "x")
    fewer = system(tmp_path / "b", 50, "x", "evil", count=90)
    corrected = system(tmp_path / "c", 50, "x", gold="b")

    assert ofax("compare", first, fewer, *QUICK[:-1]) == 0
    assert ofax("compare", first, corrected, *QUICK) == 1

    shown, told = capsys.readouterr()
    assert "Only the 90 in all" in shown and "different protocols (paper and evil)" in shown
    assert "different right answers" in told and "--data" in told
