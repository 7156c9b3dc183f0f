"""Scores equal the reference libraries', and odd rows harm nothing."""

import csv
import io
import json
import shutil

import numpy as np
import pytest

from ofax.evaluation.metrics import meteor
from ofax.evaluation.metrics.java import Aligner, ptb_tokenize
from ofax.evaluation.predictions import read_predictions
from ofax.evaluation.reporting.scores import render_scores
from ofax.evaluation.statistics import Statistic
from ofax.tasks.vqa_answers import normalise
from tests.helpers import SAMPLES, changed, ofax, score, scored_row

THREE = SAMPLES / "results/predictions.jsonl"
QUICK = ("bleu1", "bleu4", "rouge_l", "cider")
needs_java = pytest.mark.skipif(not shutil.which("java"), reason="there is no Java")


def row(number, explanation, *references, answer="a", **fields):
    return scored_row(str(number), "vcr", answer, explanation, {"a": 1.0}, references, **fields)


@needs_java
@pytest.mark.parametrize(("protocol", "key"), [("ofax", "ptb"), ("evil", "untokenised")])
def test_real_outputs_score_as_the_reference_libraries_do(sample, protocol, key):
    expected = json.loads((sample / "data/expected/scores.json").read_text())
    rows = [r for name in expected["files"] for r in read_predictions(sample / "data/study" / name)]
    wanted = [
        *expected["files"]["vcr_predictions.jsonl"][key],
        *["bertscore"] * (protocol == "ofax"),
    ]

    tasks = score(rows, protocol, wanted, samples=0)["tasks"]

    for task, result in tasks.items():
        file = expected["files"][f"{task}_predictions.jsonl"]
        figures = {**file[key], "bertscore": file["bertscore"]["f1"]}
        for view in ("filtered", "unfiltered", "scaled"):
            assert [result[view][name] for name in wanted] == pytest.approx(
                [figures[n] for n in wanted], abs=0.01
            )
    assert len(tasks) == 3
    assert ptb_tokenize(list(expected["ptb_examples"])) == list(expected["ptb_examples"].values())


def test_the_three_accuracies_and_the_three_views():
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider

    def library(rows):
        texts = (
            {r.id: list(r.example.explanations) for r in rows},
            {r.id: [r.said.explanation] for r in rows},
        )
        return [
            100 * Bleu(4).compute_score(*texts, verbose=0)[0][0],
            100 * Cider().compute_score(*texts)[0],
        ]

    rows = read_predictions(THREE)

    result = score(rows, "paper", QUICK)["tasks"]["vqax"]

    assert [result["accuracies"][n] for n in ("majority", "any", "soft")] == pytest.approx(
        [100 / 3, 200 / 3, 190 / 3]
    )
    assert (result["accuracy"], result["rows"], result["kept"]) == (pytest.approx(190 / 3), 3, 2)
    views = {
        view: [result[view]["bleu1"], result[view]["cider"]]
        for view in ("filtered", "unfiltered", "scaled")
    }
    assert views["filtered"] == pytest.approx(library(rows[:2]))
    assert views["unfiltered"] == pytest.approx(library(rows))
    assert views["scaled"] == pytest.approx([2 / 3 * value for value in library(rows)])


@needs_java
def test_nlxgpt_reports_any_keeps_the_majority_and_takes_the_last_because():
    rows = read_predictions(THREE)
    rows[1] = changed(rows[1], explanation="it sleeps because Its eyes are shut.")

    result = score(rows, "nlxgpt", QUICK)["tasks"]["vqax"]

    assert (result["accuracy"], result["kept"]) == (pytest.approx(200 / 3), 1)
    assert result["filtered"]["rouge_l"] == pytest.approx(100)


ODD = [
    "",
    " ",
    "a\rb",
    "a\u2028b\x85c\x0bd",
    "a ||| b",
    "<a",
    "b>",
    "no.",
    "5 caf\u00e9s \U0001f600",
    "\x00",
]


@needs_java
@pytest.mark.long
def test_odd_texts_and_a_german_locale_move_no_other_row(monkeypatch):
    from pycocoevalcap.meteor.meteor import Meteor as LibraryMeteor

    candidates = ["the dog runs fast", "a red bus", "he is sleeping", ""]
    references = [["a dog is running", "it runs"], ["a red bus"], ["the man sleeps"], ["no"]]
    whole, each = LibraryMeteor().compute_score(
        dict(enumerate(references)), {i: [c] for i, c in enumerate(candidates)}
    )
    for name in ("JAVA_TOOL_OPTIONS", "_JAVA_OPTIONS"):
        monkeypatch.setenv(name, "-Duser.language=de -Duser.country=DE")

    with Aligner() as process:
        pairs = zip([*ODD, *candidates], [*([text] for text in ODD), *references], strict=True)
        ours = Statistic(np.array([process.counts(*pair) for pair in pairs]), meteor.formula)
        weights = np.eye(len(ODD) + 4)[len(ODD) :]
        assert ours(weights) == pytest.approx(each)
        assert ours(weights.sum(0, keepdims=True)) == pytest.approx([whole])
    tokens = ptb_tokenize([text for odd in ODD for text in (odd, "It isn't RED.")])
    assert tokens[1::2] == ["it is n't red"] * len(ODD)


def test_an_empty_explanation_scores_zero_and_still_counts():
    rows = [row(1, "a dog runs", "a dog runs"), row(2, " ", "a cat sits")]

    result = score(rows, "paper", ("rouge_l", "bertscore"))["tasks"]["vcr"]["filtered"]

    assert [result["rouge_l"], result["bertscore"]] == pytest.approx([50, 50], abs=1e-3)


def test_what_cannot_run_is_missing_with_a_remedy_and_never_a_number(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("OFAX_BERTSCORE_MODEL", str(tmp_path))

    assert ofax("score", THREE, "--json") == 0

    scores = json.loads(capsys.readouterr().out)
    assert set(scores["tasks"]["vqax"]["filtered"].values()) == {None}
    assert (
        "apt install" in scores["missing"]["cider"]
        and "OFAX_BERTSCORE_MODEL" in scores["missing"]["bertscore"]
    )
    wrong = score([row(1, "a", "a", answer="b")], "paper", QUICK)["tasks"]["vcr"]
    assert wrong["filtered"]["rouge_l"] is None and wrong["unfiltered"]["rouge_l"] == 100


def test_intervals_resample_images_and_not_rows():
    def width(rows_per_image):
        rows = [
            row(i, "", "", answer="ab"[i // 200], picture=str(i // rows_per_image))
            for i in range(400)
        ]
        low, high = score(rows, "paper", ())["tasks"]["vcr"]["intervals"]["accuracy"]
        return high - low

    # 2 x 1.96 x 50 / sqrt(n), for n of 400 and of 100
    assert [width(1), width(4)] == pytest.approx([9.8, 19.6], rel=0.12)


def test_every_export_names_its_protocol_and_keeps_text_as_text():
    rows = [changed(r, task="=a|b_c") for r in read_predictions(THREE)]
    scores = score([*rows, row(1, "a", "a")], "paper", QUICK)

    exports = {form: render_scores(scores, form) for form in ("text", "markdown", "latex", "csv")}

    assert all("paper" in text for text in exports.values())
    assert r"=a\|b\_c" in exports["markdown"] and r"=a\textbar{}b\_c &" in exports["latex"]
    table = {
        (r["task"], r["view"], r["metric"]): r["value"]
        for r in csv.DictReader(io.StringIO(exports["csv"]))
    }
    assert table["'=a|b_c", "filtered", "spice"] == ""
    assert float(table["mean", "accuracies", "soft"]) == pytest.approx((190 / 3 + 100) / 2)


@pytest.mark.parametrize(
    ("raw", "normal"),
    [
        ("The Two T-Shirts.", "2 t shirts"),
        ("1,000", "1000"),
        ("3.5", "3.5"),
        ("dont", "don't"),
        ("a", ""),
        ("none", "0"),
    ],
)
def test_vqa_normalisation(raw, normal):
    assert normalise(raw) == normal
