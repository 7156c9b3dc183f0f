"""Guessing, a model's lead over it, and the sentence that says which is ahead."""

import json
import math
import random

import pytest
from scipy import stats

import ofax
from ofax.evaluation.guessing import guessed
from ofax.evaluation.reporting.scores import render_scores
from ofax.evaluation.statistics.lead import against_guessing
from ofax.records import Example
from tests.helpers import ofax as command
from tests.helpers import score, scored_row


def row(key, said, gold, question="Which?", **more):
    return scored_row(str(key), "mine", said, "so", {gold: 1.0}, ("so",), question=question, **more)


def taught(*pairs):
    return [Example("", "mine", question, answers={answer: 1.0}) for question, answer in pairs]


def lead_of(won, lost, tied, looks=1, to_a_picture=1):
    """Guessing always says a."""
    pairs = [("b", "b")] * won + [("b", "a")] * lost + [("a", "a")] * tied
    rows = [row(n, *pair, picture=f"p{n // to_a_picture}") for n, pair in enumerate(pairs)]
    rows = guessed(rows, lambda _: taught(("Which?", "a")))
    return against_guessing([rows], lambda each: each.credit, looks)


def test_the_guess_is_the_questions_commonest_answer_then_its_choices_then_its_tasks():
    train = taught(*[("Side?", "left")] * 2, ("side? ", "right"), *[("Any?", "yes")] * 4)
    train += taught(("Both?", "red, blue"), ("Other?", "right"), ("More?", "right"))
    rows = [
        row(0, "", "x", "SIDE?"),
        row(1, "", "x", "Side?", choices=("up", "right")),
        row(2, "", "x", "New?", choices=("left", "right")),
        row(3, "", "x", "New?"),
        row(4, "", "x", "Both?", choices=("red", "green", "blue")),
        row(5, "", "x", "New?", choices=("zebra", "ant")),
    ]

    found = [each.guess for each in guessed(rows, lambda _: train)]

    assert found == ["left", "right", "right", "yes", "red, blue", "ant"]


def test_without_training_rows_no_row_gives_its_own_answer_away():
    fixed = [row(n, "a", "a" if n < 9 else "b", "Fixed?") for n in range(12)]
    unique = [row(f"u{n}", "", f"z{n}", f"Q{n}?", choices=(f"z{n}", f"y{n}")) for n in range(12)]

    guess = score(fixed + unique, metrics=[])["tasks"]["mine"]["guess"]

    assert (guess["accuracy"], guess["from_train"]) == (pytest.approx(100 * 9 / 24), False)


def test_a_constant_answer_to_each_question_never_beats_the_rows_own_guess():
    rows = [row(f"{n}{gold}", gold, gold, f"{gold}?") for gold in ("yes", "left") for n in range(9)]

    guess = score(rows, metrics=[])["tasks"]["mine"]["guess"]

    assert (guess["accuracy"], guess["verdict"]) == (100, "no_better")


@pytest.mark.parametrize("looks", [1, 12])
def test_the_interval_is_bonett_and_prices(looks):
    gain, loss, rows = 14 + 1, 3 + 1, 50 + 2
    centre = (gain - loss) / rows
    error = math.sqrt(((gain + loss) / rows - centre**2) / rows)
    reach = error * stats.t.ppf(1 - 0.025 / looks, rows - 1)

    found = lead_of(14, 3, 33, looks)

    assert found["interval"] == pytest.approx([100 * (centre - reach), 100 * (centre + reach)])
    assert (found["accuracy"], found["lead"]) == pytest.approx((72, 22))
    assert found["ahead"] == (looks == 1)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ((10, 0, 10), "ahead"),
        ((0, 0, 40), "no_better"),
        ((5, 9, 30), "no_better"),
        ((7, 2, 11), "too_few_rows"),
        ((2, 0, 18), "too_few_rows"),
        ((5, 0, 4), "too_few_rows"),
        ((300, 280, 9000), "no_better"),
    ],
)
def test_a_lead_is_shown_absent_or_beyond_these_rows(counts, expected):
    assert lead_of(*counts)["verdict"] == expected


def test_rows_about_one_picture_count_as_one():
    assert lead_of(40, 20, 40)["ahead"] and not lead_of(40, 20, 40, to_a_picture=10)["ahead"]


def test_the_best_of_many_blind_models_is_seldom_said_to_be_ahead():
    rng = random.Random(0)

    def is_called_ahead(allowing):
        gold = rng.choices("ab", k=30)
        tries = [rng.choices("ab", k=30) for _ in range(40)]
        hits = [sum(map(str.__eq__, said, gold)) for said in tries]
        best = hits.index(max(hits))
        pairs = list(zip(tries[best], gold, strict=True))
        won, lost = pairs.count(("b", "b")), pairs.count(("b", "a"))
        return lead_of(won, lost, 30 - won - lost, 40 if allowing else 1)["ahead"]

    assert sum(is_called_ahead(True) for _ in range(200)) <= 8
    assert sum(is_called_ahead(False) for _ in range(200)) >= 50


def test_a_question_that_does_not_recur_is_never_named():
    rows = [row(n, "a", "a", ("Side?", "Any?")[n % 2]) for n in range(20)]
    rows += [row(f"own{n}", "a", "a", "Is Jane Roe's scan fine?", picture="p") for n in range(4)]

    guess = against_guessing([rows], lambda each: each.credit)

    assert [each["question"] for each in guess["questions"]] == ["Side?", "Any?"]


def two_questions():
    """The model knows the side, and says yes to all else."""
    for n in range(90):
        side, split = ("left", "right")[n % 3 == 0], "train" if n < 60 else "test"
        shared = {"image": f"{n}.png", "split": split, "predicted_explanation": "so"}
        shared["explanation"] = "so"
        yield shared | {"question": "Side?", "answer": side, "predicted_answer": side}
        yield shared | {
            "question": "Any?",
            "answer": ("no", "yes")[n % 5 > 0],
            "predicted_answer": "yes",
        }


def test_scores_begin_with_the_verdict_and_name_a_question_that_was_not_learnt():
    scores = ofax.score(
        list(two_questions()), split="test", task="mine", metrics=["rouge_l", "bertscore"]
    )
    guess, text = scores["tasks"]["mine"]["guess"], render_scores(scores)

    assert guess["from_train"] and guess["accuracy"] == pytest.approx(100 * (20 + 24) / 60)
    assert {
        each["question"]: (round(each["accuracy"]), each["ahead"]) for each in guess["questions"]
    } == {
        "Side?": (67, True),
        "Any?": (80, False),
    }
    assert text.startswith(
        "On these rows, the model is ahead of guessing for mine (90.0% right against 73.3%), but "
        'it is no better than guessing for "Any?" (80.0% right against 80.0%). Do not rely'
    )
    assert "The reasons of mine are 1 fixed text(s), so their scores mean little" in text
    assert "majority" not in text and "not asked" not in text
    assert render_scores(scores, "markdown").startswith("On these rows")
    assert "mine,guess=Any?,lead,0.0" in render_scores(scores, "csv")


def test_compare_and_table_judge_each_side(tmp_path, capsys):
    good = [each for each in two_questions() if each["question"] == "Side?"]
    for name, rows in {
        "good": good,
        "blind": [r | {"predicted_answer": "left"} for r in good],
    }.items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows))
    paths = tmp_path / "blind.jsonl", tmp_path / "good.jsonl"
    how = {"split": "test", "task": "mine", "metrics": []}

    assert (
        command("compare", *paths, "--split", "test", "--task", "mine", "--metrics", "bertscore")
        == 0
    )
    table = ofax.table(dict(zip(("blind", "good"), paths, strict=True)), **how)

    assert capsys.readouterr().out.startswith(
        "On these rows, the first is no better than guessing for mine (66.7% right against 66.7%); "
        "the second is ahead of guessing for mine (100.0% right against 66.7%)."
    )
    assert [each["mine"]["guess"]["ahead"] for each in table.values()] == [False, True]
