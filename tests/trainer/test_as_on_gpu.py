"""The decisions that only a GPU reaches, taken on a CPU that has a planted memory."""

import base64
import gc
import json
import re
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import ofax
from ofax.common.images import encode_image
from ofax.models.loading import load_model
from ofax.models.ofa.model import Ofa
from ofax.models.vlm.model import PretrainedVlm
from ofax.tracking.store import connect
from tests import helpers
from tests.as_on_gpu import as_on_gpu, variables
from tests.helpers import EXACT, LORA, ROOT, lines, losses, run, settings
from trainer.distributed.ranks import join
from trainer.engine import Engine
from trainer.loop import fit
from trainer.setup import largest_rows, open_run

WIDE = {**EXACT, "resolution": 256, "max_steps": 2, "explanations": False}
"""A row then needs about 20 MiB, beside 28 MiB of weights, gradients and Adam's moments."""

TIGHT, TIGHTER, ASKING, MAIN = 150, 85, 40, 1250
"""MiB."""


def chosen(run):
    return json.loads((run / "run.json").read_text())["hardware"]


def test_only_the_hardware_module_names_cuda():
    """So `as_on_gpu` reaches every branch. `plan --device cuda` takes the name from its user."""
    sources = [
        p
        for top in ("ofax", "trainer", "tuning", "datasets_wds")
        for p in (ROOT / top).rglob("*.py")
    ]
    branching = re.compile(r'torch\.cuda|"cuda"|is_cuda|is_cpu|type [=!]= "cpu"')

    naming = {str(path.relative_to(ROOT)) for path in sources if branching.search(path.read_text())}

    assert naming == {"ofax/common/hardware.py", "ofax/cli/plan.py"}


def test_a_run_takes_the_largest_micro_batch_that_fits_and_a_resume_keeps_it(shards, runs, capsys):
    config = settings(shards, runs / "a", **WIDE | {"max_steps": 3})
    fit(config.replace(out=runs / "cpu"))

    with as_on_gpu(mib=TIGHT) as memory:
        fit(config.replace(stop_after=1))
    assert (chosen(runs / "a")["micro_batch_size"], memory.refusals) == (4, 1)
    with as_on_gpu(mib=1000):
        fit(config.replace(stop_after=2))
    assert chosen(runs / "a")["micro_batch_size"] == 4
    with as_on_gpu(mib=TIGHTER):
        fit(config)

    assert chosen(runs / "a")["micro_batch_size"] < 4
    assert "Micro-batches of 4 do not fit" in capsys.readouterr().err
    assert losses(runs / "a") == pytest.approx(losses(runs / "cpu"), abs=1e-4)


def test_the_recorded_peak_is_the_runs_and_not_the_trials(shards, runs):
    with as_on_gpu(mib=4096):  # The trial's ballast alone takes a tenth of that.
        fit(settings(shards, runs / "a", max_steps=1))

    (peak,) = json.loads((runs / "a/run.json").read_text())["peak_memory_gb"]
    assert 0.02 < peak < 0.2  # Weights, gradients and Adam's moments are 0.027 GiB.


def test_the_size_that_the_trial_refused_would_have_run_out_of_memory(shards, runs, monkeypatch):
    monkeypatch.setattr("trainer.hardware.trial.Trial.fits", lambda *_, **__: True)

    with as_on_gpu(mib=TIGHT), pytest.raises(torch.OutOfMemoryError):
        fit(settings(shards, runs / "a", **WIDE))


@pytest.fixture
def uneven(tmp_path):
    """Rows that are largest in one way each, and a larger one that is left out of training."""
    shapes = {"pixels": (64, 64), "left-out": (64, 64)}
    words = {"prompt": (30, 1), "target": (1, 40), "left-out": (90, 90)}
    rows = []
    for number, name in enumerate([*"abcdefgh", "pixels", "prompt", "target", "left-out"]):
        question, reason = words.get(name, (1, 1))
        picture = Image.new("RGB", shapes.get(name, (16, 16)), (number, 0, 0))
        texts = {"question": "海" * question, "answer": "yes", "explanation": "海" * reason}
        rows.append({"id": name, "split": "train", "image": encode_image(picture), **texts})
    (tmp_path / "exclude.csv").write_text("task,id\nmine,left-out\n")
    return ofax.shard(task="mine", source=rows, out=tmp_path / "shards")


def test_the_largest_rows_are_found_by_tokens_and_by_pixels(uneven, tiny_qwen, runs, tmp_path):
    how = {**LORA, "task": "mine", "model": str(tiny_qwen), "exclude": tmp_path / "exclude.csv"}
    config = settings(uneven.folder, runs / "a", **how)

    with open_run(config, join()) as setup:
        largest = largest_rows(setup, load_model(config))

    by_tokens, by_pixels = (
        [row.prompt.example.id for row in rows] for rows in largest.micro_batches(2)
    )
    assert (by_tokens, by_pixels[0]) == (["target", "prompt"], "pixels")
    step = [setup.data.train["mine"][draw.example].id for draw in largest.step(4, ranks=2)]
    assert step == ["target", "target", "pixels", "pixels"]


@pytest.mark.parametrize(
    "more", [{"quantize": "4bit"}, {"reward": "accuracy", "samples": 2}, {"zero_stage": 3}]
)
def test_the_trial_leaves_a_transformers_model_as_it_was(shards, tiny_qwen, runs, more):
    config = settings(
        shards, runs / "cpu", model=str(tiny_qwen), **LORA, **more, max_steps=2, batch_size=4
    )
    fit(config)

    with as_on_gpu():
        fit(config.replace(out=runs / "gpu"))

    assert losses(runs / "gpu") == losses(runs / "cpu")


def test_no_pass_may_take_cudnns_attention_or_tf32(shards, tiny_qwen, runs, monkeypatch):
    attend, allowed = torch.nn.functional.scaled_dot_product_attention, []

    def noting(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        allowed.append(torch.backends.cudnn.conv.fp32_precision == "tf32")
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noting)
    how = {"activation_checkpointing": True, "max_steps": 1, "eval_every": 1, "batch_size": 2}
    with as_on_gpu():
        fit(settings(shards, runs / "a", model=str(tiny_qwen), **LORA, **how))

    assert allowed and not any(allowed) and torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cudnn.allow_tf32


def test_training_from_python_leaves_no_weight_in_memory(shards, tiny_qwen, runs, monkeypatch):
    weights, close = [], Engine.close

    def noting(engine):
        weights.extend(map(weakref.ref, engine.model.parameters()))
        close(engine)

    monkeypatch.setattr(Engine, "close", noting)
    gc.disable()
    try:
        ofax.train(**{**helpers.QUICK, **LORA, "model": tiny_qwen}, data=shards, out=runs / "a")
        assert weights and not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_validation_halves_a_batch_that_does_not_fit(trained, shards, runs, monkeypatch, capsys):
    config = settings(
        shards, runs / "roomy", model=str(trained), max_steps=1, eval_every=1, explanations=False
    )
    fit(config)
    generate = Ofa.generate

    def for_two_rows(model, batch, search):  # It fails late, when the batch's loss is known.
        if len(batch.rows) > 2:
            raise torch.OutOfMemoryError
        return generate(model, batch, search)

    monkeypatch.setattr(Ofa, "generate", for_two_rows)
    fit(config.replace(out=runs / "tight"))

    (roomy,), (tight,) = (lines(runs / name / "validation.jsonl") for name in ("roomy", "tight"))
    assert "A batch of 6 ran out of memory. Going on with 3." in capsys.readouterr().err
    for task, figures in roomy["tasks"].items():
        assert tight["tasks"][task].pop("guess") == figures.pop("guess")
        assert tight["tasks"][task] == pytest.approx(figures, abs=1e-4)


@pytest.mark.parametrize("command", ["evaluate", "predict", "label"])
def test_a_command_halves_a_batch_that_does_not_fit(command, trained, scenes, tmp_path):
    pictures = sorted((scenes / "vqax/images").iterdir())[:16]
    table = tmp_path / "rows.csv"
    rows = [f"{path},What colour is the shape?,red,train" for path in pictures]
    table.write_text("\n".join(["image,question,answer,split", *rows]))
    data = ofax.shard(task="mine", source=table, images=scenes / "vqax/images", out=tmp_path / "s")

    def answers(out):
        arguments, file = {
            "evaluate": (
                ["--data", data.folder, "--task=mine", "--split=train", "--metrics"],
                "predictions.jsonl",
            ),
            "label": (["--data", data.folder, "--task=mine"], ".labels-mine/predictions.jsonl"),
            "predict": (["--input", table, "--task=vqax", "--images", scenes / "vqax/images"], ""),
        }[command]
        how = ["--model", trained, "--resolution=256", "--max-new-tokens=8", "--precision=fp32"]
        assert helpers.ofax(command, *how, "--out", out, *arguments) == 0
        return [row.get("text") or row["predicted_answer"] for row in lines(out / file)]

    with as_on_gpu(mib=ASKING) as memory:
        said = answers(tmp_path / "tight.jsonl")

    assert memory.refusals and said == answers(tmp_path / "roomy.jsonl")


def test_a_row_that_does_not_fit_alone_is_named(trained, shards, tmp_path):
    where = {"data": shards, "task": "vqax", "split": "val", "out": tmp_path, "resolution": 672}

    with as_on_gpu(mib=30), pytest.raises(ofax.OfaxError, match=r"vqax row \S+, of \d+ tokens"):
        ofax.evaluate(model=trained, **where)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_a_smaller_batch_does_not_last_for_good(tiny_qwen, monkeypatch, message):
    sizes, generate = [], PretrainedVlm.generate

    def failing_once(model, batch, search):
        sizes.append(len(batch.rows))
        if len(sizes) == 1:
            raise RuntimeError(message)
        return generate(model, batch, search)

    monkeypatch.setattr(PretrainedVlm, "generate", failing_once)
    monkeypatch.setattr("ofax.models.batching._RECOVERY_BATCHES", 3)
    row = {"image": Image.new("RGB", (16, 16)), "text": "What?"}

    ofax.load(tiny_qwen, max_new_tokens=1).ask_many([row] * 14, batch_size=4)

    assert sizes == [4, 2, 2, 2, 4, 4]


@pytest.mark.long
def test_the_server_answers_more_clients_than_fit_at_once(trained, scenes, tmp_path):
    pictures = sorted((scenes / "vqax/images").iterdir())[:20]
    how = {"resolution": 256, "max_new_tokens": 8}
    expected = [ofax.load(trained, **how).ask(path, "What colour?").text for path in pictures]
    port = helpers.free_port()
    command = [
        "ofax",
        "serve",
        "--model",
        trained,
        "--resolution=256",
        "--max-new-tokens=8",
        "--port",
        port,
    ]

    def ask(path):
        body = {
            "task": "vqax",
            "text": "What colour?",
            "image": base64.b64encode(path.read_bytes()).decode(),
        }
        request = urllib.request.Request(
            f"http://127.0.0.1:{port}/predict",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        return json.load(urllib.request.urlopen(request, timeout=120))["text"]

    with helpers.started(*command, log=tmp_path / "log", RANK="0", **variables(ASKING)):
        helpers.wait_until(lambda: "Serving" in (tmp_path / "log").read_text())
        with ThreadPoolExecutor(len(pictures)) as clients:
            assert list(clients.map(ask, pictures)) == expected

    assert "ran out of memory. Going on with" in (tmp_path / "log").read_text()


@pytest.mark.long
def test_two_ranks_take_what_fits_the_one_with_less_memory(shards, runs):
    how = {**WIDE, "batch_size": 32, "eval_every": 2, "max_new_tokens": 4, "val_rows": 2}
    config = settings(shards, runs / "cpu", **how)
    fit(config)
    stages = {"a": None, "b": 2, "c": 3}
    configs = [config.replace(out=runs / name, zero_stage=stage) for name, stage in stages.items()]

    launcher = ("deepspeed", "--num_gpus=2", f"--master_port={helpers.free_port()}")
    helpers.fit_on_two_ranks(runs, configs, launcher, **variables(1500, 400))

    for name in stages:
        assert chosen(runs / name)["micro_batch_size"] < 16
        assert losses(runs / name) == pytest.approx(losses(runs / "cpu"), abs=1e-4)

    asking = [
        "--model",
        runs / "a",
        "--data",
        shards,
        "--task=combined",
        "--split=train",
        "--metrics",
    ]
    done = run(
        "ofax", "evaluate", "--ranks=2", "--out", runs / "two", *asking, **variables(ASKING, 1000)
    )
    assert done.returncode == 0 and "ran out of memory. Going on" in done.stderr, done.stderr[
        -3000:
    ]
    assert helpers.ofax("evaluate", "--out", runs / "one", *asking) == 0
    one, two = (
        [row["text"] for row in lines(runs / n / "predictions.jsonl")] for n in ("one", "two")
    )
    assert one == two


def test_the_main_job_rehearses_trains_validates_tests_and_registers(sample, runs):
    """On real rows. The memory is too small for a rank's whole share of a step."""
    data = ofax.shard(task="combined", source=sample / "data/evil-mini", out=runs / "shards")
    job = ["deepspeed", f"--master_port={helpers.free_port()}", ROOT / "trainer/main.py"]
    job += [
        "--task=combined",
        "--data",
        data.folder,
        "--out",
        runs / "main",
        "--test",
        "--register=main",
    ]
    job += ["--model=tiny", "--from-scratch", "--resolution=64", "--batch-size=16", "--max-steps=4"]
    job += ["--warmup-steps=2", "--lr=1e-3", "--val-rows=16", "--max-new-tokens=6", "--workers=1"]

    rehearsal = run(*job, "--dry-run", **variables(MAIN))
    assert rehearsal.returncode == 0 and "The real run" in rehearsal.stdout, rehearsal.stderr[
        -3000:
    ]
    done = run(*job, **variables(MAIN))

    assert done.returncode == 0, done.stderr[-3000:]
    assert chosen(runs / "main")["micro_batch_size"] < 16
    assert json.loads((runs / "main/run.json").read_text())["peak_memory_gb"][0] * 1024 <= MAIN
    assert (
        lines(runs / "main/validation.jsonl")
        and len(list(runs.glob("main/eval/*/report.html"))) == 3
    )
    assert connect(f"sqlite:///{runs}/mlflow.db").get_model_version("main", "1")
