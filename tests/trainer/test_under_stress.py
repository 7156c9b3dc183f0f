"""A run stays true to itself when its files, its reward or its process are disturbed."""

import functools
import json
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ofax
from ofax.measures.fingerprint import fingerprint
from ofax.models.loading import load_model, load_setup
from ofax.models.options import ModelOptions, Opening
from ofax.models.store import model_notes
from ofax.replies import ReplyFormat
from ofax.tasks import COMBINED
from tests.helpers import LORA, QUICK, flags, losses, settings, started, wait_until
from tests.models.tiny_vlm import save_tiny_vlm
from trainer.loop import fit

OPENED = {
    "ofa": {"resolution": 48, "boxes": "text", "instruction": "Be brief.", "max_new_tokens": 90},
    "smolvlm": {
        "image_tiles": 2,
        "instruction": "",
        "reply_format": "reason-first",
        "max_new_tokens": 90,
    },
    "qwen2.5": {"max_pixels": 3136, "reason_first": True, "max_new_tokens": 90},
}


def test_these_cases_cover_every_setting_that_a_model_keeps():
    only_for_opening = {"ema", "trained_on", "trust_remote_code"}

    assert {name for case in OPENED.values() for name in case} == {
        *Opening.fields()
    } - only_for_opening


@pytest.mark.parametrize("kind", OPENED)
def test_a_checkpoint_holds_all_that_the_run_took_from_its_start_model(kind, shards, runs):
    base = "nano" if kind == "ofa" else save_tiny_vlm(runs / "base", kind)
    start = ofax.export(base, out=runs / "start", **OPENED[kind])
    config = settings(shards, runs / "a", model=str(start), resolution=None, max_steps=2)

    def traits(model):
        plain = str | int | float | bool | tuple | ReplyFormat | None
        both = vars(model) | vars(model.processor) | vars(model.traits)
        found = {name: value for name, value in both.items() if isinstance(value, plain)}
        return found | {"processor": model.processor.describe(), "lineage": None, "training": None}

    expected = traits(load_model(config)) | {"trained_tasks": COMBINED}
    fit(config.replace(stop_after=1))
    shutil.rmtree(start)
    resumed = load_setup(runs / "a/checkpoints/step-1/setup", ModelOptions())
    fit(config)

    assert traits(resumed) == expected
    assert traits(ofax.load(runs / "a").local.model) == expected
    assert expected["max_new_tokens"] == 90


def test_a_checkpoint_without_notes_takes_the_limit_from_the_start_model(shards, runs):
    start = ofax.export("nano", out=runs / "start", max_new_tokens=12)
    config = settings(shards, runs / "a", model=str(start), max_steps=2)
    fit(config.replace(stop_after=1))
    saved = runs / "a/checkpoints/step-1"
    state = json.loads((saved / "state.json").read_text())
    del state["files"]["setup/notes.json"]
    (saved / "setup/notes.json").unlink()
    (saved / "state.json").write_text(json.dumps(state))

    fit(config)

    assert model_notes(runs / "a/model")["max_new_tokens"] == 12


def test_an_edited_reward_is_told_and_recorded_and_a_finished_run_refuses_it(
    trained, shards, runs, capsys
):
    def train(code, **more):
        (runs / "r.py").write_text(f"{code}\ndef own(_, said):\n    return len(said.text) / SCALE")
        how = {"model": trained, "reward": f"{runs}/r.py:own", "samples": 2, "max_new_tokens": 4}
        ofax.train(**{**QUICK, **how, **more}, data=shards, out=runs / "a")
        return capsys.readouterr().err

    train("SCALE = 50", stop_after=1)
    assert "has changed" not in train("SCALE = 50  # A comment.\nOTHER = 1", stop_after=2)
    assert "has changed. Steps up to 2 " in train("SCALE = 5")

    record = json.loads((runs / "a/run.json").read_text())["code"]
    assert [entry["after_step"] for entry in record] == [0, 2]
    assert "changed after step 2" in (runs / "a/model/README.md").read_text()
    assert "has changed" not in train("SCALE = 5")
    with pytest.raises(ofax.OfaxError, match="trained with another version of"):
        train("SCALE = 50")


@pytest.mark.parametrize(
    ("code", "edit"),
    [
        ("f = lambda e, p: len(p.text)", ("text", "answer")),
        ("def g(x): return x + 1\nf = lambda e, p: g(2)", ("+ 1", "- 1")),
        ("W = {'a', 'b'}\nf = lambda e, p: sum(w in W for w in p.text)", ("'b'", "'c'")),
        ("import functools\nf = functools.partial(lambda e, p, k: k, k=3)", ("3", "4")),
        ("def make(k): return lambda e, p: k\nf = make(3)", ("3", "4")),
        ("class R:\n k = 3\n def __call__(self, e, p): return self.k\nf = R()", ("3", "4")),
    ],
)
def test_a_fingerprint_follows_the_code_and_what_it_reads(code, edit):
    def of(text):
        names = {"__name__": "notebook"}
        exec(text, names)
        return fingerprint(names["f"])

    assert of(code) == of(f"\n\nunused = 1\n{code}") != of(code.replace(*edit))


def test_lambdas_and_partials_each_get_a_name(trained, shards, runs):
    def constant(_example, _said, value):
        return value

    rewards = [lambda *_: 1, lambda *_: 2, *(functools.partial(constant, value=v) for v in (3, 4))]
    how = {"model": trained, "reward": rewards, "samples": 2, "max_new_tokens": 2, "max_steps": 1}

    run = ofax.train(**{**QUICK, **how}, data=shards, out=runs / "a")

    assert run.history[0]["rewards"] == {"lambda": 1, "lambda_2": 2, "partial": 3, "partial_2": 4}


def damage(path):
    """In place, so that every hard link has it."""
    with path.open("r+b") as file:
        file.seek(-400, 2)
        file.write(b"\x3f" * 400)


@pytest.mark.parametrize("quantize", [None, "4bit"])
def test_damaged_frozen_weights_are_mended_in_a_run_and_in_a_pause(shards, runs, quantize, capsys):
    base = save_tiny_vlm(runs / "base")
    how = {"model": str(base), "quantize": quantize, "save_every": 1, "max_steps": 6, **LORA}
    config, saved = settings(shards, runs / "a", **how), runs / "a/checkpoints"
    fit(config.replace(out=runs / "calm"))

    def damage_once(result):
        if result["step"] == 1:
            damage(saved / "step-1/frozen.safetensors")
        return True

    fit(config.replace(stop_after=3, eval_every=1, val_rows=1), damage_once)
    assert "written anew" in capsys.readouterr().err
    moved = base.rename(runs / "moved")
    fit(config.replace(stop_after=4, val_rows=1))
    damage(saved / "step-4/frozen.safetensors")
    with pytest.raises(ofax.OfaxError, match="Every checkpoint"):
        fit(config.replace(val_rows=1))
    save_tiny_vlm(base)
    damage(base / "model.safetensors")
    with pytest.raises(ofax.OfaxError, match="Every checkpoint"):
        fit(config.replace(val_rows=1))
    shutil.copytree(moved, base, dirs_exist_ok=True)
    fit(config.replace(val_rows=1))

    assert "restored from the start model" in capsys.readouterr().err
    assert losses(runs / "a") == losses(runs / "calm")


def test_calls_in_threads_take_turns(shards, runs):
    def train(name):
        return ofax.train(**QUICK, data=shards, out=runs / name)

    alone = train("alone")
    with ThreadPoolExecutor(3) as threads:
        together = list(threads.map(train, "aba"))

    assert all(losses(run.folder) == losses(alone.folder) for run in together)


@pytest.mark.parametrize("name", ["nano", "base"])
def test_a_folder_that_has_a_models_name_is_never_passed_over(name, trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path / name)
    monkeypatch.chdir(tmp_path)

    with pytest.raises(ofax.OfaxError, match=f"Give './{name}'"):
        ofax.load(name)
    for folder in (f"./{name}", Path(name), ofax.export(Path(name), out="copy")):
        assert ofax.load(folder).traits.trained_tasks


@pytest.mark.long
def test_sigterm_at_the_end_of_a_dry_run_leaves_nothing(shards, runs):
    command = ("ofax", "train", *flags(shards, runs / "a", task="vqax"), "--dry-run")
    with started(*command, log=runs / "log") as process:
        wait_until(lambda: list(runs.glob(".a.dry-run/checkpoints/step-3")))
        wait_until(lambda: "mlflow" in json.loads((runs / ".a.dry-run/run.json").read_text()))
        wait_until(lambda: "peak_memory_gb" in (runs / ".a.dry-run/run.json").read_text())
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(1.5)  # It has left the loop, whose own handler would take the signal.
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) != 0

    assert not (runs / ".a.dry-run").exists()
