import json
import shutil

import pytest

from ofax.evaluation.settings import Scoring
from ofax.study.export import format_ratings
from ofax.study.protocol import UNNAMED, Judgement, Rating, Ratings, blinded
from ofax.study.score import agreement, score_study
from ofax.tracking.store import connect
from tests.helpers import ofax

PAPER = {
    "vqax": (
        1475,
        89.46,
        89.88,
        [43.93, 22.37, 31.12, 2.58],
        [5.36, 13.69, 1.63],
        [4.95, 12.00, 2.31],
    ),
    "esnlive": (
        1110,
        85.71,
        84.99,
        [41.08, 22.61, 33.96, 2.34],
        [5.77, 17.84, 5.14],
        [6.94, 14.41, 7.39],
    ),
    "vcr": (
        1282,
        68.85,
        87.60,
        [26.44, 19.50, 53.35, 0.70],
        [21.14, 20.44, 3.43],
        [5.46, 12.56, 2.34],
    ),
}


@pytest.mark.parametrize("task", PAPER)
def test_the_papers_own_ratings_give_its_tables(sample, capsys, task):
    kept, model, reference, preferences, *shortcomings = PAPER[task]

    assert (
        ofax(
            "study", "score", sample / f"data/study/{task}_mturk_results.csv", "--json", "--metrics"
        )
        == 0
    )

    found = json.loads(capsys.readouterr().out)
    assert (found["kept"], found["total"], list(found["tasks"])) == (kept, 1500, [task])
    assert [found["model"]["rating"], found["reference"]["rating"]] == pytest.approx(
        [model, reference], abs=0.01
    )
    assert list(found["preference"].values()) == pytest.approx(preferences, abs=0.01)
    for side, expected in zip(("model", "reference"), shortcomings, strict=True):
        assert list(found[side]["shortcomings"].values()) == pytest.approx(expected, abs=0.01)


def test_agreement_is_krippendorffs_interval_alpha():
    # Pairs differ by 0, 0 and 1: observed disagreement 2/6. Expected: 2 x 3 x 3 / (6 x 5).
    assert agreement([[0, 0], [1, 1], [0, 1], [1]]) == pytest.approx(1 - (2 / 6) / (18 / 30))
    assert agreement([[1, 1], [1, 1]]) is None


def test_intervals_resample_examples_and_metrics_are_ranked_against_ratings():
    def rating(example, rater):
        good = example % 2
        judgements = {
            "model": Judgement("yes" if good else "no", ()),
            "reference": Judgement(None, ()),
        }
        return Rating(
            "vqax",
            str(example),
            str(rater),
            True,
            judgements,
            None,
            "a cat" if good else "the sky",
            ("a cat",),
        )

    found = score_study(
        Ratings("", UNNAMED, [rating(e, r) for e in range(100) for r in range(5)]),
        Scoring(metrics=["bertscore"]),
    )

    # 2 x 1.96 x 50 / sqrt(100 examples), not of 500 ratings
    assert found["intervals"]["model"]["rating"] == pytest.approx([40.2, 59.8], abs=1.3)
    assert found["reference"]["rating"] is None and found["agreement"] == 1
    assert found["tasks"]["vqax"]["metric_correlations"]["bertscore"] > 0.85


def gathered(study="first", against="small"):
    """Ann and Bo say yes to all, and Cy says no. Cy also gets half of the tasks wrong."""

    def rating(example, code, name):
        verdict = Judgement("no", ("confusing_sentence",)) if name == "cy" else Judgement("yes", ())
        right, texts = name != "cy" or example % 2 == 0, ("=it, is", ("a b",))
        sides = {"model": verdict, "reference": Judgement("yes", ())}
        return Rating(
            "vqax", str(example), code, right, sides, "model", *texts, name, 5.0 + example
        )

    raters = {"0A": "ann", "0B": "bo", "0C": "cy"}
    rows = [rating(example, *pair) for example in range(4) for pair in raters.items()]
    return Ratings(study, {"model": "large", "reference": against}, rows)


def test_the_studys_own_csv_scores_names_both_models_and_raters_can_be_excluded(tmp_path, capsys):
    (tmp_path / "ratings.csv").write_text(format_ratings(gathered(), (), {}), encoding="utf-16")
    (tmp_path / "out.txt").write_text("Participant id\r\nCY\r\nnever-came\r\n")
    command = ("study", "score", tmp_path / "ratings.csv", "--metrics")

    assert ofax(*command, "--json") == 0
    found = json.loads(capsys.readouterr().out)
    assert ofax(*command, "--exclude-raters", tmp_path / "out.txt") == 0
    shown, warnings = capsys.readouterr()

    assert found == json.loads(json.dumps(score_study(gathered(), Scoring(metrics=()))))
    assert (found["kept"], found["model"]["rating"]) == (10, pytest.approx(80))
    figures = [
        found["by_rater"][0][n] for n in ("participant", "task_accuracy", "seconds", "agreement")
    ]
    assert figures == ["cy", 50, 6.5, 50]
    assert (
        shown.partition("\n\n")[2].split()[3:5] == ["large", "small"] and "8 of 8  100.0" in shown
    )
    assert "cy (excluded)" in shown and "line 3: never-came" in warnings


def test_a_second_study_is_logged_beside_the_first(trained, runs):
    run = shutil.copytree(trained, runs / "a")
    for name, against in (("first", "small"), ("second", "the dataset")):
        (runs / "ratings.csv").write_text(format_ratings(gathered(name, against), (), {}))
        assert ofax("study", "score", runs / "ratings.csv", "--log-to", run, "--metrics") == 0

    client = connect(f"sqlite:///{runs}/mlflow.db")
    (logged,) = client.search_runs([client.get_experiment_by_name("ofax").experiment_id])

    assert {name for name in logged.data.metrics if name.endswith("/kept")} == {
        "study/first - large against small/vqax/kept",
        "study/second - large against the dataset/vqax/kept",
    }


def test_punctuation_does_not_tell_the_sides_apart():
    written, generated = (
        "Mr. Li is wet. He has 2.5 hats , so! ",
        "mr li is wet, he has 2.5 hats, so",
    )

    assert blinded(written) == blinded(generated) == generated
