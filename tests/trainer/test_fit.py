"""What a run leaves behind, and how it picks its model."""

import json
import re
import shutil
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file

from ofax.common import hardware
from ofax.errors import OfaxError
from ofax.models.ofa.model import Ofa
from ofax.models.store import model_notes
from ofax.tracking.contest import contest
from ofax.tracking.registry import _tags
from ofax.tracking.store import connect
from sharding.writer import shard_task
from tests.helpers import flags, lines, losses, ofax, settings
from trainer.engine import Engine
from trainer.loop import fit
from trainer.optim import LossScale
from trainer.validation import Validator, sample


def test_a_run_reports_its_mix_steps_and_settings(shards, runs, capsys):
    assert ofax("train", *flags(shards, runs / "a", max_steps=5, log_every=2, temperature=1e9)) == 0

    mix = [line.split() for line in capsys.readouterr().err.splitlines() if line.startswith("vqax")]
    assert mix == [["vqax", "40", "33.3%", "0.33"]]  # A third of 5 x 8 examples, out of 40.
    rows = lines(runs / "a/metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 4, 5]
    assert all(
        sum(row["examples"].values()) == 8 and row["examples_per_second"] > 0 for row in rows
    )

    assert ofax("train", "--config", runs / "a/config.json", "--out", runs / "b") == 0
    assert losses(runs / "b") == losses(runs / "a")


def test_mlflow_holds_the_settings_metrics_versions_and_fingerprint(trained, shards, capsys):
    ofax("inspect", shards, "--json")
    fingerprint = json.loads(capsys.readouterr().out)["fingerprint"]
    client = connect(f"sqlite:///{trained.parent / 'mlflow.db'}")

    run = client.get_run(json.loads((trained / "run.json").read_text())["mlflow"]["run_id"])

    assert (run.info.status, run.data.params["lr"]) == ("FINISHED", "0.004")
    assert run.data.tags["fingerprint"] == fingerprint
    assert run.data.tags["versions/torch"] == torch.__version__.partition("+")[0]
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [m.value for m in sorted(history, key=lambda m: m.step)] == losses(trained)
    assert run.data.metrics["val/score"] == lines(trained / "validation.jsonl")[-1]["score"]


def test_the_validation_score_is_the_mean_of_accuracy_times_bertscore(
    trained, shards, tmp_path, capsys
):
    where = ("--model", trained / "model", "--data", shards, "--task", "combined", "--split", "val")
    ofax(
        "evaluate", *where, f"--out={tmp_path}", "--precision=fp32", "--metrics=bertscore", "--json"
    )
    tasks = json.loads(capsys.readouterr().out)["tasks"].values()

    (validation,) = lines(trained / "validation.jsonl")

    expected = sum(t["accuracy"] * t["unfiltered"]["bertscore"] / 100 for t in tasks) / 3
    assert validation["score"] == pytest.approx(expected, abs=1e-3) and expected > 0


def test_the_best_model_is_kept_and_patience_ends_the_run(shards, runs, monkeypatch):
    scores, weights = iter([10, 30, 20, 30, 99]), []

    def scripted(self, engine, stopping, looks):
        weights.append(engine.model.encoder.image_proj.weight.detach().clone())
        return {
            "score": next(scores),
            "loss": len(weights),
            "accuracy": 0,
            "criterion": "c",
            "tasks": {},
        }

    monkeypatch.setattr(Validator, "__call__", scripted)
    config = settings(
        shards, runs / "a", max_steps=20, eval_every=1, patience=2, explanations=False
    )
    fit(config.replace(stop_after=3))  # The best score and the count outlast a pause.

    result = fit(config)

    assert (result.step, result.finished) == (4, True)
    assert model_notes(runs / "a/model")["step"] == 2
    assert torch.equal(
        load_file(runs / "a/model/model.safetensors")["encoder.image_proj.weight"], weights[1]
    )


def test_the_best_model_outlasts_a_resume_without_validation_or_bertscore(
    shards, runs, monkeypatch
):
    results = iter([("accuracy x BERTScore", 40, 50), ("accuracy", 45, 45)])

    def scripted(self, engine, stopping, looks):
        criterion, score, accuracy = next(results)
        return {
            "score": score,
            "loss": 1,
            "accuracy": accuracy,
            "criterion": criterion,
            "tasks": {},
        }

    monkeypatch.setattr(Validator, "__call__", scripted)
    config = settings(shards, runs / "a", eval_every=1, explanations=False)

    fit(config.replace(stop_after=2))
    fit(config.replace(eval_every=0))

    assert model_notes(runs / "a/model")["step"] == 1


def test_without_bertscores_model_that_is_said_before_step_one(shards, runs, monkeypatch, capsys):
    monkeypatch.setenv("OFAX_BERTSCORE_MODEL", str(runs))

    assert ofax("train", *flags(shards, runs / "a", task="vqax", max_steps=1, eval_every=1)) == 0

    assert "chosen by accuracy alone" in capsys.readouterr().err.partition("Step 1")[0]
    (validation,) = lines(runs / "a/validation.jsonl")
    assert (validation["criterion"], validation["tasks"]["vqax"]["bertscore"]) == ("accuracy", None)


def test_data_without_a_val_split_trains_and_says_so(scenes, runs, capsys):
    source = shutil.copytree(scenes / "vqax", runs / "source")
    (source / "val_x.json").unlink()
    shard_task("vqax", source, runs / "shards")

    assert ofax("train", *flags(runs / "shards", runs / "a", task="vqax", eval_every=2)) == 0

    assert "no val split of vqax, so the last weights are kept" in capsys.readouterr().err
    assert model_notes(runs / "a/model")["step"] == 4


@pytest.fixture
def poison(monkeypatch):
    """Makes the pixels of the chosen forward passes NaN, as a broken kernel might."""

    def at(passes):
        forward, count = Ofa.forward, iter(range(1, 1000))

        def poisoned(self, batch):
            if next(count) in passes:
                batch.inputs["pixels"] = batch.inputs["pixels"] * torch.nan
            return forward(self, batch)

        monkeypatch.setattr(Ofa, "forward", poisoned)

    return at


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_non_finite_loss_skips_its_step_and_harms_nothing(shards, runs, poison, stage):
    config = settings(shards, runs / "a", zero_stage=stage, micro_batch_size=4, max_steps=6)
    poison({3})  # The first of step 2's two passes.
    fit(config.replace(stop_after=1))
    before = load_file(runs / "a/model/model.safetensors")

    fit(config.replace(stop_after=2))
    after = load_file(runs / "a/model/model.safetensors")
    fit(config)

    assert all(torch.equal(before[name], after[name]) for name in before)
    rows = lines(runs / "a/metrics.jsonl")
    assert [row["step"] for row in rows if row.get("skipped")] == [2]
    assert rows[1]["loss"] is None and rows[-1]["loss"] < rows[0]["loss"]


def test_a_run_of_non_finite_losses_stops_with_the_examples_ids(shards, runs, poison):
    poison(range(3, 1000))

    with pytest.raises(OfaxError, match=r"(?s)10 steps in a row.*step 3: \w+:\S+.*step 12:"):
        fit(settings(shards, runs / "a", max_steps=50, save_every=1))

    assert sorted(path.name for path in (runs / "a/checkpoints").iterdir()) == ["step-1", "step-2"]


def test_profile_writes_a_trace_of_three_steps(shards, runs):
    fit(settings(shards, runs / "a", max_steps=6, profile=True))

    events = json.loads((runs / "a/trace.json").read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep") for event in events) == 3


def test_validation_takes_one_sample_whatever_the_seed_and_older_runs_their_whole_split(
    shards, runs
):
    short = {"task": "vqax", "eval_every": 2, "explanations": False}
    fit(settings(shards, runs / "sampled", **short, val_rows=4))
    older = settings(shards, runs / "older", **short)
    fit(older.replace(stop_after=1))
    stored = json.loads((runs / "older/config.json").read_text())
    assert stored.pop("val_rows") == 4000
    (runs / "older/config.json").write_text(json.dumps(stored))

    fit(older)

    sampled, whole = (
        lines(runs / n / "validation.jsonl")[0]["tasks"]["vqax"] for n in ("sampled", "older")
    )
    assert (sampled["examples"], sampled["sampled_from"], whole["examples"]) == (4, 6, 6)
    assert json.loads((runs / "older/config.json").read_text())["val_rows"] == 0
    places = sample(14_339, 4000)
    assert len(set(places)) == 4000 and sum(places) / 4000 == pytest.approx(14_339 / 2, rel=0.03)
    ours, theirs = (_tags(runs / name / "model") for name in ("sampled", "older"))
    _, reason = contest(runs, ours, nullcontext(runs), theirs, validate=lambda _: ours)
    assert "scored again" in reason


def test_patience_counts_from_the_model_that_is_kept(shards, runs, monkeypatch):
    found = iter([3.0, 2.0, 1.0, 1.5, 1.5, 0.1])  # The score never moves, so the loss decides.
    common = {"score": 0, "accuracy": 0, "criterion": "c", "tasks": {}}
    monkeypatch.setattr(Validator, "__call__", lambda *_: {**common, "loss": next(found)})

    result = fit(
        settings(shards, runs / "a", max_steps=9, eval_every=1, patience=2, explanations=False)
    )

    assert (result.step, model_notes(runs / "a/model")["step"]) == (5, 3)


def test_an_fp16_overflow_skips_steps_until_the_scale_fits(shards, runs, monkeypatch):
    monkeypatch.setattr("trainer.engine.LossScale", lambda: LossScale(2.0**32))
    config = settings(shards, runs / "a", precision="fp16", max_steps=18, batch_size=2)

    fit(config)

    skipped = [row.get("skipped", False) for row in lines(runs / "a/metrics.jsonl")]
    assert all(skipped[:11]) and not skipped[-1]
    assert LossScale().value == 65_536


def test_a_gpu_that_torch_cannot_use_is_an_error_and_no_cpu_run(shards, runs, monkeypatch, capsys):
    if hardware.GPU_FILES.joinpath("nvidiactl").exists():
        pytest.skip("this machine has NVIDIA's driver")
    (runs / "nvidia0").touch()
    monkeypatch.setattr(hardware, "GPU_FILES", runs)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)

    assert ofax("train", *flags(shards, runs / "a")) == 1

    assert re.search(r"cannot use it: .*(NVIDIA driver|with CUDA)", capsys.readouterr().err)
    for name, value in {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}.items():
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert hardware.local_device().type == "cpu"


def test_deepspeed_probes_for_no_compiler_and_no_library_prints_into_the_json(
    shards, runs, monkeypatch, capsys
):
    import deepspeed

    step = Engine.step
    monkeypatch.delitem(vars(deepspeed.ops), "__compatible_ops__", raising=False)
    monkeypatch.setattr(deepspeed.ops, "_probe_compatible_ops", pytest.fail)
    monkeypatch.setattr(Engine, "step", lambda *arguments: print("[WARNING]") or step(*arguments))

    assert ofax("train", *flags(shards, runs / "a", max_steps=1), "--json") == 0

    assert json.loads(capsys.readouterr().out)["finished"]
