"""Settings mean the same through every door, can be seen, and suit a small table."""

import inspect
import json
import pydoc
import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ofax as library
from ofax.common.doors import without_flags
from ofax.errors import OfaxError
from ofax.jobs import sweep
from tests.helpers import QUICK, ROOT, flags, losses, ofax, run
from trainer.objectives import OBJECTIVES
from trainer.settings.config import TrainConfig, resolve
from trainer.settings.effects import describe_idle
from tuning import driver


def code_in(page, containing):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)


def test_the_class_has_the_defaults_of_the_command():
    assert TrainConfig(task="vqax", data="shards").batch_size == 16
    assert TrainConfig(task="vqax").model == "nano"
    with pytest.raises(OfaxError, match="--dropout must be 0"):
        TrainConfig(task="vqax", data="shards", reward="cider").replace(dropout=0.1)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (["--reward=accuracy", "--vary=dropout=0,0.1"], "--dropout must be 0"),
        (["--vary=samples=4,8"], "need a --reward"),
        (["--task=vqax", "--temperature", "1", "2"], "would repeat one run"),
        (["--vary=learning-rate=1,2"], "Did you mean lr?"),
        (["--vary=reward=cider,cidre"], "There is no reward 'cidre'"),
    ],
)
def test_a_sweep_refuses_what_train_would(shards, tmp_path, capsys, search, message):
    assert ofax("sweep", "--data", shards, "--model=nano", "--out", tmp_path, *search) == 1

    assert message in capsys.readouterr().err


def test_a_sweep_can_vary_the_rewards_and_their_own_settings(shards, tmp_path, monkeypatch):
    def brief(_example, said):
        return -len(said.text)

    monkeypatch.setattr(driver, "run_sweep", lambda space, _: space)
    vary = {"reward": ["accuracy", ["cider=2", brief]], "samples": ["4", "8"]}

    space = sweep.sweep(data=shards, model="nano", out=tmp_path, lr=[1e-4], vary=vary)

    trials = [space.config(point, tmp_path) for point in space.grid(None)]
    assert {(t.objective_settings.reward, t.objective_settings.samples) for t in trials} == {
        (reward, samples)
        for reward in (("accuracy",), ("cider=2", "python:brief"))
        for samples in (4, 8)
    }
    assert all((t.dropout, t.drop_path, t.label_smoothing) == (0, 0, 0) for t in trials)


@pytest.mark.parametrize(
    ("given", "idle"),
    [
        ({"task": "vqax", "temperature": 0.7}, ["--temperature"]),
        ({"task": "vqax,vcr", "temperature": 0.7}, []),
        ({"task": "vqax", "temperature": 1, "val_rows": 4000, "eval_every": 0}, []),
        ({"task": "vqax", "shuffle_choices": True}, ["--shuffle-choices"]),
        ({"task": "vcr", "eval_every": 0, "val_rows": 9, "beams": 2}, ["--val-rows"]),
        ({"task": "vcr", "reward": "accuracy", "answer_weight": 2}, ["--answer-weight"]),
        ({"task": "vcr", "explanations": False, "bertscore_model": "b"}, ["--bertscore-model"]),
    ],
)
def test_a_setting_without_effect_says_so(given, idle):
    warnings = describe_idle(resolve({"data": "shards", **given}), validates=True)

    assert [warning.split()[0] for warning in warnings] == idle


def test_help_starts_with_ten_flags_and_has_sections(capsys):
    assert ofax("train", "--help") == 0

    sections = re.split(r"\n(?=\S.*:\n)", capsys.readouterr().out)
    first = re.findall(r"^  (--[\w-]+)", sections[2], re.MULTILINE)
    assert len(sections) > 10 and len(first) == 10 and {"--lr", "--lora", "--epochs"} < {*first}


def test_python_shows_every_keyword_with_its_type_and_text():
    shown = " ".join(pydoc.plain(pydoc.render_doc(library.train)).split())

    assert TrainConfig.fields().keys() < inspect.signature(library.train).parameters.keys()
    assert "lora: int | None" in shown and "lr: The learning rate at the end" in shown
    assert "--" not in shown
    assert "rank_answers" in inspect.signature(library.load).parameters


@pytest.mark.long
def test_mypy_knows_the_keywords_and_the_results(tmp_path):
    (tmp_path / "user.py").write_text(
        "import ofax\n"
        "run: ofax.Run = ofax.train(task='a', lr=1e-4, epochs=3, lora=16, reward=['cider'])\n"
        "ofax.train(task='a', learning_rate=1e-4)\n"
        "ofax.train(task='a', lora='big')\n"
        "ofax.score('a')['tasks']['a']['acuracy']\n"
        "ofax.trian\n"
    )

    done = run("mypy", tmp_path / "user.py", cwd=ROOT)

    assert re.findall(r"user.py:(\d): error", done.stdout) == ["3", "4", "5", "6"], done.stdout


def test_a_wrong_name_suggests_the_right_one(capsys):
    with pytest.raises(OfaxError, match=r"learning_rate: .* Did you mean lr\?"):
        library.train(task="vqax", learning_rate=1e-4)
    with pytest.raises(OfaxError, match=r"Did you mean max_new_tokens\?"):
        library.load("nano", max_tokens=5)
    with pytest.raises(OfaxError, match=r"Did you mean metrics\?"):
        library.score("a", metric=[])
    assert ofax("train", "--num-train-epochs", 3) == 2
    assert "did you mean --epochs?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("message", "in_python"),
    [
        (
            "--lora-alpha needs adapters. Add --lora 16, say.",
            "`lora_alpha` needs adapters. Add lora=16, say.",
        ),
        ("Pass --no-test.", "Pass test=False."),
        ("Give --column image=NAME.", 'Give column={"image": "NAME"}.'),
        ("Use --quantize 4bit.", 'Use quantize="4bit".'),
        ("It needs --zero-stage 1, 2 or 3.", "It needs `zero_stage` 1, 2 or 3."),
        ("'a --text' is no answer to runs/a--b.", "'a --text' is no answer to runs/a--b."),
        (
            "Register it with: ofax register a --name b",
            "Register it with: ofax register a --name b",
        ),
    ],
)
def test_a_python_caller_gets_keywords_and_not_flags(message, in_python):
    assert without_flags(message) == in_python


def test_the_manuals_objective_is_one_file_and_one_line(shards, runs, monkeypatch):
    names = {}
    (runs / "scaled.py").write_text(code_in("architecture.md", "ObjectiveSettings"))
    exec(compile((runs / "scaled.py").read_text(), runs / "scaled.py", "exec"), names)
    monkeypatch.setitem(OBJECTIVES, "scaled", names["ScaledSettings"])

    assert ofax("train", *flags(shards, runs / "plain", max_steps=1)) == 0
    assert ofax("train", *flags(shards, runs / "a", max_steps=1), "--loss-factor=3") == 0

    assert losses(runs / "a")[0] == pytest.approx(3 * losses(runs / "plain")[0])
    assert json.loads((runs / "a/config.json").read_text())["objective"] == "scaled"
    with pytest.raises(OfaxError, match=r"`loss_factor` was 3\.0"):
        library.train(**QUICK | {"max_steps": 1}, data=shards, out=runs / "a", loss_factor=2)


def test_a_short_run_says_what_to_change_and_its_lines_reach_tensorboard(
    shards, runs, capsys, monkeypatch
):
    monkeypatch.chdir(runs)
    names, heard = {}, []
    exec(code_in("training.md", "SummaryWriter").partition("run = ")[0], names)
    callbacks = [lambda _: 1 / 0, names["to_tensorboard"], heard.append]
    how = QUICK | {"task": "vqax", "eval_every": 2, "max_new_tokens": 4}

    done = library.train(**how, data=shards, out="a", callbacks=callbacks)

    told = capsys.readouterr().err
    for words in ("only 4 step(s)", "Raise `epochs`", "no reason for 6 of 6", "only 6 row(s)"):
        assert words in told
    assert told.count("ZeroDivisionError") == 1 and "best so far" not in told
    assert [line for line in heard if "split" not in line] == done.history
    assert [line for line in heard if "split" in line] == done.validations
    names["writer"].close()
    events = EventAccumulator(names["writer"].log_dir).Reload()
    assert [e.value for e in events.Scalars("train/loss")] == pytest.approx(losses(done.folder))
    assert [e.step for e in events.Scalars("val/loss")] == [2, 4]
