"""A run loses nothing to a pause, a damaged checkpoint or a full disk."""

import json
import os
import resource
import shutil
import signal
import zlib

import pytest
import torch

from ofax.common.files import sha256
from ofax.errors import OfaxError
from ofax.predict.local import LocalModel
from ofax.tracking.store import connect
from sharding.writer import shard_task
from tests.helpers import flags, lines, losses, ofax, settings, wait_until
from trainer.loop import fit

LONG = {"max_steps": 6, "save_every": 2}


@pytest.fixture(scope="module")
def undisturbed(shards, tmp_path_factory, _empty_store):
    folder = tmp_path_factory.mktemp("undisturbed")
    shutil.copy(_empty_store, folder)
    fit(settings(shards, folder / "run", **LONG))
    return folder / "run"


@pytest.fixture
def paused(shards, runs):
    """A run with dropout on, and checkpoints at steps 2 and 4."""
    config = settings(shards, runs / "a", **LONG)
    fit(config.replace(stop_after=4))
    return config


def test_a_resumed_run_is_the_same_run(paused, undisturbed, runs):
    shutil.rmtree(paused.out / "checkpoints/step-4")  # As if it had died before this save,
    with (paused.out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')  # in the middle of a line.

    fit(paused)

    assert losses(paused.out) == losses(undisturbed)
    assert sha256(paused.out / "model/model.safetensors") == sha256(
        undisturbed / "model/model.safetensors"
    )
    assert sorted(path.name for path in (paused.out / "checkpoints").iterdir()) == [
        "step-4",
        "step-6",
    ]
    client = connect(f"sqlite:///{runs / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("ofax").experiment_id])
    assert sorted(m.step for m in client.get_metric_history(run.info.run_id, "loss")) == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]


def test_a_signal_cuts_validation_short_and_the_resume_makes_it_up(shards, runs, monkeypatch):
    config = settings(shards, runs / "a", max_steps=4, eval_every=2, explanations=False)
    complete, calls = LocalModel.in_batches, []

    def signalled(*arguments, **options):
        calls.append(signal.raise_signal(signal.SIGTERM))
        return complete(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(LocalModel, "in_batches", signalled)
        result = fit(config)

    assert (result.step, result.signal, len(calls)) == (2, signal.SIGTERM, 1)
    assert fit(config).finished
    assert [row["step"] for row in lines(runs / "a/validation.jsonl")] == [2, 4]


def test_resuming_a_finished_run_changes_nothing(shards, undisturbed):
    def contents():
        files = [
            *undisturbed.glob("checkpoints/**/*.*"),
            *undisturbed.glob("model/*"),
            undisturbed / "metrics.jsonl",
        ]
        return {path: sha256(path) for path in files}

    before = contents()

    assert ofax("train", *flags(shards, undisturbed, **LONG)) == 0

    assert contents() == before


@pytest.mark.parametrize("damage", ["flip", "cut", "no state"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    paused, undisturbed, shards, capsys, damage
):
    (path,) = (paused.out / "checkpoints/step-4").glob("*.pt")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    if damage == "no state":
        path.with_name("state.json").write_text("{")
    else:
        path.write_bytes(data if damage == "flip" else data[:1000])

    assert ofax("train", *flags(shards, paused.out, **LONG)) == 0

    assert "step-4 is damaged" in capsys.readouterr().err
    assert losses(paused.out) == losses(undisturbed)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(paused):
    for path in paused.out.glob("checkpoints/*/*.pt"):
        path.unlink()

    with pytest.raises(OfaxError, match="Every checkpoint"):
        fit(paused)

    assert len(lines(paused.out / "metrics.jsonl")) == 4


def test_a_failed_write_never_costs_the_last_good_checkpoint(paused, undisturbed):
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 << 20, limits[1]))  # Half of a checkpoint.
    try:
        with pytest.raises(OfaxError, match="Cannot write the checkpoint of step 6"):
            fit(paused.replace(keep_checkpoints=1))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

    assert sorted(path.name for path in (paused.out / "checkpoints").iterdir()) == [
        "step-2",
        "step-4",
    ]
    fit(paused)
    assert losses(paused.out) == losses(undisturbed)


def test_changed_settings_or_data_are_refused_by_name(paused, scenes, shards, runs):
    with pytest.raises(OfaxError, match=r"--lr was 0.001, and is now 0.002"):
        fit(paused.replace(lr=2e-3))

    moved = shutil.copytree(shards, runs / "moved")
    assert fit(paused.replace(data=str(moved), stop_after=5, micro_batch_size=2)).step == 5

    source = shutil.copytree(scenes / "esnlive", runs / "source")
    table = source / "esnlive_train.csv"
    table.write_text(table.read_text().replace("entailment", "neutral", 1))
    shard_task("esnlive", source, moved)
    with pytest.raises(OfaxError, match="esnlive/train data has changed"):
        fit(paused.replace(data=str(moved)))


def test_an_attempt_that_saved_nothing_does_not_bind_the_folder(shards, runs):
    with pytest.raises(OfaxError, match="no model"):
        fit(settings(shards, runs / "a", model="nanno"))

    assert fit(settings(shards, runs / "a")).finished


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_checkpoint_runs(paused, runs):
    (path,) = (paused.out / "checkpoints/step-4").glob("*.pt")
    torch.save({"module": _Trap(runs / "ran")}, path)
    state = json.loads(path.with_name("state.json").read_text())
    state["files"][path.name] = [path.stat().st_size, zlib.crc32(path.read_bytes())]
    path.with_name("state.json").write_text(json.dumps(state))

    with pytest.raises(OfaxError, match="more than weights"):
        fit(paused)

    assert not (runs / "ran").exists()


def test_training_goes_on_while_a_checkpoint_of_its_own_step_is_written(
    shards, runs, undisturbed, monkeypatch
):
    config, save = settings(shards, runs / "a", **LONG, keep_checkpoints=3), torch.save

    def slowly(state, file):  # The disk takes until the step after the next is in the log.
        if "step-2" in str(file.name):
            wait_until(lambda: len(lines(config.out / "metrics.jsonl")) == 4, seconds=60)
        save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", slowly)
        fit(config.replace(stop_after=4))
    shutil.rmtree(config.out / "checkpoints/step-4")
    fit(config)

    assert losses(config.out) == losses(undisturbed)


def test_a_resume_needs_no_start_model_and_keeps_what_the_hardware_chose(shards, runs, monkeypatch):
    assert ofax("convert", "nano", "--resolution=48", "--out", runs / "start") == 0
    start = {"model": str(runs / "start"), "resolution": None, "precision": "auto"}
    config = settings(shards, runs / "a", **start, eval_every=50, explanations=False)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    fit(config.replace(out=runs / "calm", micro_batch_size=2))
    fit(config.replace(stop_after=2, micro_batch_size=2))

    shutil.rmtree(runs / "start")
    assert ofax("convert", "nano", "--resolution=32", "--out", runs / "start") == 0
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    fit(config.replace(stop_after=3))
    shutil.rmtree(runs / "start")
    fit(config)

    assert losses(runs / "a") == losses(runs / "calm")
