import json

import pytest

from ofax.study.protocol import Judgement, Rating
from ofax.study.score import agreement, score_study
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
def test_the_papers_own_ratings_give_its_tables(shared, capsys, task):
    kept, model, reference, preferences, *shortcomings = PAPER[task]

    assert (
        ofax(
            "study", "score", shared / f"data/study/{task}_mturk_results.csv", "--json", "--metrics"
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

    found = score_study([rating(e, r) for e in range(100) for r in range(5)], ["bertscore"])

    # 2 x 1.96 x 50 / sqrt(100 examples), not of 500 ratings
    assert found["intervals"]["model"]["rating"] == pytest.approx([40.2, 59.8], abs=1.3)
    assert found["reference"]["rating"] is None and found["agreement"] == 1
    assert found["tasks"]["vqax"]["metric_correlations"]["bertscore"] > 0.85
