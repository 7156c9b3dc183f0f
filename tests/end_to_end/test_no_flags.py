"""Runs that name little more than their task, their data and their model."""

import json
import math
import random
import shutil

import pytest
import torch

import ofax
from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.models.store import model_notes, read_adapter
from ofax.records import Example, Target
from ofax.tasks import get_task
from ofax.tracking.store import connect
from tests.helpers import lines, losses
from tests.helpers import ofax as command
from tests.models.tiny_vlm import save_tiny_vlm
from tests.planted import drawn
from trainer.settings.config import resolve

SMALL = {"task": "mine", "model": "nano", "resolution": 32, "precision": "fp32", "workers": 0}
"""These only save time."""
QUESTION, CHOICES = "Is it fine?", ["pass", "fail"]


def parts(count=120, held_out=30, **changes):
    """Red ones fail. `changes` are functions of a row and its number."""
    rng = random.Random(0)
    for number in range(count + 2 * held_out):
        fails = number % 3 == 0
        row = {
            "image": drawn("red" if fails else "blue", rng),
            "question": QUESTION,
            "choices": CHOICES,
            "answer": CHOICES[fails],
            "explanation": "it is red" if fails else "it is blue",
            "split": "train" if number < count else ("val", "test")[number % 2],
        }
        yield row | {name: change(row, number) for name, change in changes.items()}


def sharded(folder, rows):
    return ofax.shard(task="mine", source=list(rows), out=folder / "shards")


@pytest.fixture(scope="module")
def learnt(once):
    def make(folder):
        ofax.train(**SMALL, data=sharded(folder, parts()), out=folder / "run", log_every=1)

    return once("no-flags", make)


def test_validation_ends_a_run_that_has_learnt_and_every_door_says_so(learnt, tmp_path, capsys):
    run, data = learnt / "run", learnt / "shards"
    steps, settings = lines(run / "metrics.jsonl"), json.loads((run / "config.json").read_text())
    where = {"model": run, "data": data, "task": "mine", "metrics": []}

    test, val = (
        ofax.evaluate(**where, split=s, out=tmp_path / s)["tasks"]["mine"] for s in ("test", "val")
    )

    assert len(steps) <= 250 < settings["max_steps"]
    assert [row["lr"] for row in steps[-26::25]] == pytest.approx([1e-3, 1e-3 / 26])
    assert test["guess"]["accuracy"] == pytest.approx(100 * 2 / 3) and test["guess"]["ahead"]
    assert test["accuracy"] == 100 and test["guess"]["looks"] == 1
    assert val["guess"]["looks"] == 3 * model_notes(run / "model")["step"] // 25 >= len(steps) // 25
    assert ofax.score(tmp_path / "val", metrics=[])["tasks"]["mine"]["guess"] == val["guess"]
    sentence = "the model is ahead of guessing for mine (100.0% right against 66.7%)"
    assert sentence in (tmp_path / "test/report.html").read_text().partition("<h2>")[0]
    assert sentence in (run / "model/README.md").read_text().partition("## ")[0]
    told = (run / "train.log").read_text()
    assert told.count("Chosen for this model") == told.count("expect up to") == 1
    assert "the cap, 16,000 rows" in told


def test_the_choices_are_ranked_at_every_door_unless_that_is_turned_off(learnt, runs, monkeypatch):
    import mlflow
    import pandas as pd

    run, picture = shutil.copytree(learnt / "run", runs / "run"), drawn("red", random.Random(1))
    asked = {"text": QUESTION, "choices": ["pass", "fail", "unsure"]}
    model = ofax.load(ofax.export(run, out=runs / "export"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{runs}/mlflow.db")
    registered = mlflow.pyfunc.load_model(ofax.register(run, name="m").uri)
    table = pd.DataFrame([{"image": picture, **asked}])

    said = model.ask(picture, **asked)

    assert list(said.probabilities) == asked["choices"]
    assert json.loads(registered.predict(table)["probabilities"][0]) == pytest.approx(
        said.probabilities
    )
    assert model.ask(picture, **asked, rank_answers=False).probabilities is None
    assert ofax.load(run, rank_answers=False).ask(picture, **asked).probabilities is None
    assert not registered.predict(table, params={"rank_answers": False})["probabilities"][0]


def test_a_resume_within_the_decay_is_exact_and_a_larger_cap_lengthens_the_run(learnt, runs):
    whole = lines(learnt / "run/metrics.jsonl")
    how = SMALL | {"data": learnt / "shards", "out": runs / "a", "log_every": 1}

    ofax.train(**how, stop_after=len(whole) - 10)
    run = ofax.train(**how)

    assert losses(runs / "a") == losses(learnt / "run") and run.finished
    assert ofax.train(**how).step == len(whole)
    with pytest.raises(
        OfaxError, match=f"has taken {len(whole)} steps, and only a `max_steps` above"
    ):
        ofax.train(**how, max_steps=len(whole))
    longer = ofax.train(**how, max_steps=len(whole) + 30)
    assert longer.finished and longer.step == ofax.train(**how).step == len(whole) + 30
    assert longer.history[: len(whole)] == run.history[: len(whole)]
    assert longer.history[len(whole)]["lr"] == 1e-3
    assert longer.history[len(whole)]["loss"] < whole[0]["loss"] / 50
    shutil.rmtree(runs / "a/checkpoints")
    with pytest.raises(OfaxError, match="last checkpoint is gone"):
        ofax.train(**how, max_steps=5000)


def test_a_flag_that_is_taken_back_does_not_pass_for_the_same_run(learnt, runs):
    how = SMALL | {"data": learnt / "shards", "out": runs / "a", "stop_after": 1}
    ofax.train(**how, lr=0.1)

    with pytest.raises(OfaxError, match=r"`lr` was 0\.1, and is now 0\.001"):
        ofax.train(**how)


def test_a_blind_model_is_told_so_and_never_takes_the_alias(learnt, runs, capsys):
    good = shutil.copytree(learnt / "run", runs / "good")
    flags = [f"--{name}={value}" for name, value in SMALL.items()]
    client = connect(f"sqlite:///{runs}/mlflow.db")

    assert (
        command(
            "train", *flags, "--data", learnt / "shards", "--out", runs / "blind", "--max-steps=1"
        )
        == 0
    )
    printed = capsys.readouterr().out
    ofax.register(good, name="m", alias="champion")
    client.set_model_version_tag("m", "1", "val/score", "0.0")
    refused = ofax.register(runs / "blind", name="m", alias="champion", if_better=True)

    assert printed.startswith("On the val rows, the model is no better than guessing for mine")
    assert refused.alias is None and "it beats guessing at mine" in refused.note
    client.delete_model_version_tag("m", "1", "val/ahead_of_guessing")
    assert ofax.register(runs / "blind", name="m", alias="champion", if_better=True).alias is None
    assert str(client.get_model_version_by_alias("m", "champion").version) == "1"


@pytest.mark.long
def test_few_val_rows_get_a_fixed_length_and_rows_without_reasons_do_not_silence_it(runs):
    quarter = parts(48, 4, explanation=lambda row, n: row["explanation"] * (n % 4 == 0))

    run = ofax.train(**SMALL, data=sharded(runs, quarter), out=runs / "a", test=True)
    said = ofax.load(run.model).ask_many(list(parts(20, 0)), rank_answers=False)
    card = (ofax.export(run.model, out=runs / "export") / "README.md").read_text()

    assert run.step == model_notes(run.model)["step"] == 200 and len(run.validations) == 1
    assert {each.explanation for each in said} == {"it is red", "it is blue"}
    assert "too few rows to tell" in run.verdict and "On the test rows, there are too few" in card


def test_answers_alone_keep_a_models_reasons_and_give_a_fresh_one_none(learnt, runs):
    data = sharded(runs, parts(48, 4, explanation=lambda *_: ""))
    starts = {"tuned": {"model": learnt / "run"}, "fresh": {}}

    tuned, fresh = (
        ofax.load(ofax.train(**SMALL | start, data=data, out=runs / name, max_steps=40).model)
        for name, start in starts.items()
    )

    rows = list(parts(6, 0))
    assert all(each.explanation for each in tuned.ask_many(rows, rank_answers=False))
    assert {each.text for each in fresh.ask_many(rows)} <= set(CHOICES)


@pytest.mark.parametrize(
    ("reason_first", "expected"), [(False, "very dark red because"), (True, "very dark red")]
)
@pytest.mark.parametrize("family", [None, "smolvlm"])
def test_only_the_known_part_of_a_reply_without_a_reason_is_learnt(
    family, reason_first, expected, tmp_path
):
    name = str(save_tiny_vlm(tmp_path, family)) if family else "nano"
    processor = load_model(ModelOptions(model=name, reason_first=reason_first)).processor
    example = Example("", "mine", QUESTION, (drawn("red", random.Random(0)),))
    target = Target("very dark red", "").weighted(1, explains=True)

    (batch,) = processor.batches([get_task("mine").prompt(example, target)], 1)

    taught = batch.targets[batch.weights > 0].tolist()
    assert processor.decode(taught) == expected
    assert (taught[-1] in processor.end_tokens) == reason_first


def test_the_answers_weight_scales_its_gradient_and_leaves_the_loss():
    config = resolve(SMALL | {"data": "d", "label_smoothing": 0})
    model = load_model(config).eval()
    example = Example("", "mine", QUESTION, (drawn("red", random.Random(0)),))
    prompt = get_task("mine").prompt(example, Target("dark red", "so", answer_weight=8))
    (batch,) = model.processor.batches([prompt], 1)
    weight, answer = model.decoder.layer_norm.weight, len(model.processor.reply_ids("dark red"))
    plain = torch.nn.functional.cross_entropy(model(batch), batch.targets, reduction="none")

    found = config.objective_settings.build(model, config).losses(batch)

    torch.testing.assert_close(found, plain)
    expected = torch.autograd.grad(8 * plain[:answer].sum() + plain[answer:].sum(), weight)
    torch.testing.assert_close(torch.autograd.grad(found.sum(), weight), expected)


def test_the_limit_follows_the_longest_reply_and_several_choices_are_not_ranked(runs):
    long = " ".join(["it is red"] * 110)
    changes = {"explanation": lambda row, n: long if n == 7 else "so"}
    changes["answer"] = lambda row, n: "pass, fail" if n == 3 else row["answer"]

    run = ofax.train(
        **SMALL, data=sharded(runs, parts(10, 0, **changes)), out=runs / "a", max_steps=1
    )

    traits = ofax.load(run.model).traits
    assert 332 < traits.max_new_tokens <= 2 * 332 and not traits.decoding


@pytest.mark.long
def test_label_does_not_drop_an_answer_for_its_length(runs):
    answer = "a ring of a colour that is hard to name in few words"
    rows = parts(
        24,
        0,
        choices=lambda *_: None,
        answer=lambda *_: answer,
        explanation=lambda _, n: "so" * (n % 2),
    )
    data = sharded(runs, rows)
    run = ofax.train(**SMALL, data=data, out=runs / "a", max_steps=80, label_smoothing=0.1)
    picture = drawn("red", random.Random(1))
    wrong = sharded(
        runs / "wrong",
        parts(
            6,
            0,
            choices=lambda *_: None,
            explanation=lambda *_: "",
            answer=lambda *_: answer.replace("ring", "cat"),
        ),
    )

    kept, dropped = (
        ofax.label(model=run.model, data=each, task="mine", out=runs / name)["tasks"]["mine"]
        for name, each in {"kept": data, "dropped": wrong}.items()
    )

    assert ofax.load(run.model).ask(picture, QUESTION, answer=answer).confidence < 0.4
    assert kept["dropped"]["unlikely"] == 0 and dropped["dropped"]["unlikely"] == 6


def test_adapters_start_along_the_inputs_main_directions():
    from ofax.models.vlm.aiming import aim
    from ofax.models.vlm.weights import import_peft

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(40, 8))
    import_peft().inject_adapter_in_model(
        import_peft().LoraConfig(r=2, target_modules=["0"]), network
    )
    inputs = 0.05 * torch.randn(500, 40)
    inputs[:, [5, 9]] *= 20
    inputs[:, 0] += 30  # What all rows share.
    before, down = network(inputs), network[0].lora_A["default"].weight
    length = down.norm().item()

    with torch.no_grad():
        aim([network[0]], lambda: network(inputs))

    assert down[:, [5, 9]].norm().item() == pytest.approx(length, rel=0.01)
    assert torch.equal(network(inputs), before)


@pytest.mark.long
def test_ranks_and_zero_do_not_change_a_run_with_chosen_adapters(runs, monkeypatch):
    (runs / "code/ofax").mkdir(parents=True)  # As MLflow leaves it, on loading a model.
    (runs / "code/ofax/__init__.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(runs / "code")
    data = sharded(runs, parts(24, 4, explanation=lambda row, n: row["explanation"] * (n % 2)))
    how = {"task": "mine", "data": data, "model": save_tiny_vlm(runs / "base"), "precision": "fp32"}
    how |= {"max_steps": 6, "max_new_tokens": 30, "workers": 0}

    one = ofax.train(**how, out=runs / "one")
    for stage in (1, 3):
        ofax.train(**how, out=runs / f"two{stage}", ranks=2, zero_stage=stage)
        assert losses(runs / f"two{stage}") == pytest.approx(losses(one.folder), abs=1e-4)

    assert read_adapter(one.model).config["r"] == 16 and math.isfinite(losses(one.folder)[-1])
