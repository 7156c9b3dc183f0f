"""A number is right, or it is absent and the reason is given."""

import shutil
from dataclasses import replace

import pytest
from scipy.stats import binomtest

from ofax.common.hub import pretrained_folder
from ofax.evaluation.compare import compare
from ofax.evaluation.metrics import bertscore
from ofax.evaluation.predictions import read_predictions
from ofax.evaluation.reporting.comparison import render_comparison
from ofax.evaluation.reporting.scores import render_scores
from ofax.evaluation.rows import Results
from ofax.evaluation.settings import Scoring
from tests.helpers import SAMPLES, changed, score, scored_row

CASES = SAMPLES / "cases"
ANSWERS = {"protocol": "paper", "metrics": ()}


def said(case):
    return read_predictions(CASES / case / "said.jsonl")


def answered(answers, task="vqax"):
    return [
        scored_row(f"{n}000", task, a, "", {"baseball": 1.0}, ()) for n, a in enumerate(answers)
    ]


@pytest.mark.parametrize("form", ["text", "markdown", "latex"])
def test_every_table_shows_when_strict_and_lenient_accuracy_disagree(form):
    untuned = answered(["baseball"] + ["Baseball."] * 13 + ["golf"] * 2)
    tuned = answered(["baseball"] * 12 + ["golf"] * 4)

    compared = compare([Results(untuned)], [Results(tuned)], Scoring(**ANSWERS))

    found = compared["tasks"]["vqax"]
    assert (found["accuracy"]["difference"], found["lenient_accuracy"]["difference"]) == (
        68.75,
        -12.5,
    )
    assert "the first scores 6.2 strictly and 87.5 leniently" in render_comparison(compared, form)
    explained = [changed(row, explanation="a bat", explanations=("a big bat",)) for row in untuned]
    both_tables = render_scores(score(explained, "paper", ("rouge_l",)), form)
    assert both_tables.count("6.2 strictly and 87.5 leniently") == 2
    assert "leniently" not in render_scores(score(tuned, **ANSWERS), form)


@pytest.mark.parametrize(("right", "wrong"), [(20, 0), (0, 20), (40, 0), (3, 2), (19, 1)])
def test_rows_that_are_few_or_nearly_all_agree_get_the_exact_binomial_interval(right, wrong):
    scores = score(answered(["baseball"] * right + ["golf"] * wrong), **ANSWERS)

    exact = binomtest(right, right + wrong).proportion_ci()
    found = scores["tasks"]["vqax"]["intervals"]["accuracy"]
    assert found == pytest.approx([100 * exact.low, 100 * exact.high], abs=0.05)
    assert "There is no interval" not in render_scores(scores)


def test_an_exact_interval_counts_pictures():
    rows = [replace(row, picture=str(n % 4)) for n, row in enumerate(answered(["baseball"] * 40))]

    found = score(rows, **ANSWERS)["tasks"]["vqax"]["intervals"]["accuracy"]

    assert found == pytest.approx([100 * 0.025 ** (1 / 4), 100], abs=0.05)


def test_a_full_stop_costs_a_published_task_with_a_note_and_a_users_task_nothing():
    rows = [
        scored_row("1", task, "a", "a dog runs", {"a": 1}, ("A dog runs.",))
        for task in ("esnlive", "mine")
    ]

    scores = score(rows, "paper", ["bertscore"])

    published, own = (result["filtered"]["bertscore"] for result in scores["tasks"].values())
    assert published < 99 and own == pytest.approx(100, abs=1e-3)
    assert render_scores(scores).count("ends in a full stop") == 1


def test_bertscore_does_not_depend_on_its_models_path(tmp_path):
    copy = shutil.copytree(pretrained_folder(bertscore.MODEL), tmp_path / "mount5")
    texts = ["a dog runs"], [["the sky is grey"]]

    assert bertscore.BertScore(choice=str(copy))(*texts) == bertscore.BertScore()(*texts)


def test_a_model_that_cannot_read_a_task_gives_it_no_number():
    english = scored_row("1", "english", "a", "a dog", {"a": 1}, ("a dog",))

    scores = score([*said("bertscore-blind"), english], "paper", ["bertscore"])

    found = {task: result["filtered"]["bertscore"] for task, result in scores["tasks"].items()}
    assert found == {"vietnamese": None, "thai": None, "english": pytest.approx(100, abs=1e-3)}
    assert (
        "For thai" in (reason := scores["missing"]["bertscore"]) and "--bertscore-model" in reason
    )


@pytest.mark.slow
def test_a_multilingual_model_can_and_gives_the_librarys_figure():
    from bert_score import score as library

    rows = said("bertscore-blind")

    scores = score(rows, "paper", ["bertscore"], bertscore.MULTILINGUAL)

    texts = [row.said.explanation for row in rows], [row.references[0] for row in rows]
    expected = library(*texts, model_type=bertscore.MULTILINGUAL, num_layers=9)[2] * 100
    found = [result["filtered"]["bertscore"] for result in scores["tasks"].values()]
    assert found == pytest.approx(expected.tolist(), abs=0.01) and found[1] < found[0] < 99


def test_text_without_spaces_is_scored_by_its_characters():
    scores = score(said("cjk-ngram"), metrics=["bleu1", "bleu4", "meteor"])

    same, near = (result["filtered"] for result in scores["tasks"].values())
    assert same["bleu4"] == pytest.approx(100) and near["bleu1"] == pytest.approx(100 * 25 / 28)
    assert same["meteor"] is None and "only English" in scores["missing"]["meteor"]


def test_a_metric_that_the_rows_are_too_few_or_short_for_has_no_number():
    (row,) = said("cider-one-row")
    short = changed(row, task="short", explanation="a dog", explanations=("a dog",))

    scores = score([row, short], "paper", ["cider", "bleu2", "bleu3"])

    one, brief = (result["unfiltered"] for result in scores["tasks"].values())
    assert (
        one["cider"] is None and "needs rows whose references differ" in scores["missing"]["cider"]
    )
    assert (brief["bleu2"], brief["bleu3"]) == (pytest.approx(100), None)


def test_rows_without_references_do_not_lower_the_references_per_row():
    references = [("x", "y"), ("x", "z"), ()]
    rows = [
        scored_row(str(i), "vcr", "a", "x", {"a": 1.0}, own) for i, own in enumerate(references)
    ]

    assert score(rows, **ANSWERS)["tasks"]["vcr"]["references_per_row"] == 2
