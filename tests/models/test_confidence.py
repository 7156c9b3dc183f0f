"""Confidence is one number, whoever chose the answer, and it matches how often a model is right."""

import json
import math

import numpy as np
import pytest
from scipy.special import expit, logit

import ofax
from ofax.models.calibration import fit_open, open_confidence
from ofax.records import Example, Target
from ofax.tasks import get_task
from tests.helpers import QUICK

LONG_ANSWER = "it is the colour of a tomato and of the sea"


def test_the_fitted_slope_and_intercept_are_those_that_made_the_outcomes():
    rng = np.random.default_rng(0)
    raw = rng.random(8000)
    right = rng.random(8000) < expit(logit(raw) / 0.6 + 1.5)

    fitted = fit_open(raw, right)

    assert fitted == pytest.approx({"open": 0.6, "open_intercept": 1.5}, rel=0.08)


@pytest.mark.parametrize(
    ("raw", "rows", "right", "expected"), [(0.3, 40, True, 41 / 42), (0.8, 60, False, 1 / 62)]
)
def test_confidence_crosses_one_half_and_keeps_its_order(raw, rows, right, expected):
    fitted = fit_open(np.linspace(raw - 0.05, raw + 0.05, rows), [right] * rows)

    assert open_confidence(math.log(raw), fitted) == pytest.approx(expected, abs=0.005)
    assert open_confidence(math.log(1e-4), fitted) < 0.05


def test_a_model_that_was_saved_without_an_intercept_keeps_its_temperature():
    assert open_confidence(math.log(0.8), {"open": 0.5}) == pytest.approx(0.64 / (0.64 + 0.04))


@pytest.fixture(scope="module")
def half_explained(scenes, tmp_path_factory):
    """A model whose one long answer is always right, and came with a reason in half of its rows."""
    folder = tmp_path_factory.mktemp("half")
    pictures = sorted(scenes.glob("vqax/images/*"))
    rows = [
        {
            "image": pictures[number % 10 + 10 * (number >= 40)],
            "question": f"What is {number}?",
            "answer": LONG_ANSWER,
            "explanation": "it is" if number // 10 % 2 else "",
            "split": "train" if number < 40 else "val",
        }
        for number in range(80)
    ]
    data = ofax.shard(task="mine", source=rows, out=folder / "shards")
    schedule = {"max_steps": 50, "eval_every": 50, "lr": 4e-3, "max_new_tokens": 40}
    schedule["fit_schedule"] = False  # So that it also learns to end without a reason.
    run = ofax.train(**{**QUICK, **schedule, "task": "mine"}, data=data, out=folder / "run")
    return run, data, pictures[0]


def test_an_own_answer_and_the_same_answer_given_count_both_endings(half_explained):
    run, _, picture = half_explained
    model = ofax.load(run.model, precision="fp32")
    model.local.model.revise(temperatures={})
    example = Example("", "mine", "What is 1?", (picture.read_bytes(),))
    targets = Target(LONG_ANSWER, ""), Target(LONG_ANSWER, "it is")
    bare, explained = model.local.log_probabilities(
        [get_task("mine").prompt(example, t) for t in targets]
    )
    through_because = len(model.local.model.processor.reply_ids(f"{LONG_ANSWER} because"))
    endings = math.exp(sum(bare)), math.exp(sum(explained[:through_because]))

    samples = [model.ask(picture, example.question, sample=True, seed=seed) for seed in range(40)]
    own = [said for said in samples if said.answer == LONG_ANSWER]
    given = model.ask(picture, example.question, answer=LONG_ANSWER)

    assert min(endings) > 0.25 * max(endings)
    assert {"because" in said.text for said in own} == {False, True}
    for said in (*own, given):
        assert said.confidence == pytest.approx(sum(endings), rel=1e-3)


def test_a_long_answer_that_is_always_right_is_labelled_at_the_default_threshold(
    half_explained, tmp_path
):
    run, data, _ = half_explained

    found = ofax.label(model=run.model, data=data, task="mine", out=tmp_path)

    assert run.validations[0]["accuracy"] == 100
    assert found["tasks"]["mine"]["labelled"] == found["tasks"]["mine"]["without_explanation"] == 20


def test_labelling_names_an_overlong_answer_first_and_takes_a_raised_limit(
    half_explained, tmp_path
):
    run, data, _ = half_explained
    where = {"model": run.model, "data": data, "task": "mine", "out": tmp_path}
    forced = len(ofax.load(run.model).local.model.processor.reply_ids(f"{LONG_ANSWER} because"))

    with pytest.raises(ofax.OfaxError, match=r"The mine row \S+: An answer takes"):
        ofax.label(**where, max_new_tokens=5)
    assert not list(tmp_path.rglob("*.json*"))

    assert ofax.label(**where, max_new_tokens=forced + 1)["tasks"]["mine"]["labelled"] == 0
    assert ofax.label(**where)["tasks"]["mine"]["labelled"] == 20


def test_a_raised_limit_gives_the_predictions_of_a_fresh_evaluation(trained, shards, tmp_path):
    def evaluate(name, limit):
        where = {"data": shards, "task": "combined", "split": "val", "out": tmp_path / name}
        ofax.evaluate(model=trained, **where, max_new_tokens=limit, metrics=[], precision="fp32")
        rows = map(json.loads, (tmp_path / name / "predictions.jsonl").read_text().splitlines())
        return [(row["id"], row["explanation"], row.get("cut")) for row in rows]

    short = evaluate("a", 8)

    assert short != evaluate("a", 40) == evaluate("b", 40)
    with pytest.raises(ofax.OfaxError, match="differ from these in max_new_tokens"):
        evaluate("a", 8)
