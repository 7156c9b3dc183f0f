"""The defaults are the paper's, and a mistake is told before any training."""

import json
import re

import pytest
import torch

from ofax.common.hardware import choose_precision
from ofax.errors import OfaxError
from ofax.models.loading import load_model
from ofax.models.options import ModelOptions
from ofax.models.store import read_traits
from tests.helpers import REFERENCE, ROOT, flags, ofax, run, settings
from tests.models.tiny_vlm import save_tiny_vlm
from trainer.loop import fit
from trainer.optim import learning_rate
from trainer.settings.config import resolve
from trainer.settings.ds_config import deepspeed_config


@pytest.mark.parametrize(
    ("task", "batch"), [("vqax", 16), ("esnlive", 128), ("vcr", 64), ("combined", 128)]
)
def test_with_data_the_defaults_are_the_papers(task, batch):
    config = resolve({"task": task, "data": "shards"})

    assert (config.model, config.pretrained, config.batch_size) == ("large", True, batch)
    assert (config.label_smoothing, config.temperature, config.weight_decay) == (0.1, 1, 0.01)
    rates = [learning_rate(step, config) for step in (1, 500, 1000, 15_500, 30_000)]
    assert rates == pytest.approx([5e-8, 2.5e-5, 5e-5, 2.5e-5, 0])


def test_flags_win_over_a_file_and_the_file_over_the_recipe(tmp_path):
    (tmp_path / "a.toml").write_text('task = "vcr"\nmax-steps = 7\nlr = 0.5', encoding="utf-16")

    config = resolve({"data": "shards", "lr": "1e-3"}, tmp_path / "a.toml")

    assert (config.max_steps, config.lr, config.batch_size) == (7, 1e-3, 64)


@pytest.mark.parametrize("frozen", [False, True])
def test_only_pretrained_embeddings_and_statistics_are_frozen(tmp_path, frozen):
    start = REFERENCE / "fairseq_mini.pt" if frozen else "nano"
    assert ofax("convert", start, "--out", tmp_path / "folder") == 0
    network = load_model(options := ModelOptions(model=str(tmp_path / "folder")))

    network.prepare_training(options)

    assert network.encoder.embed_tokens.weight.requires_grad is not frozen
    assert network.encoder.embed_images.bn1.training is not frozen
    assert network.encoder.embed_images.bn1.weight.requires_grad
    assert [network.decoder.layers[index].drop_path for index in (0, -1)] == pytest.approx([0, 0.1])


@pytest.mark.parametrize(
    ("features", "chosen"), [({"avx512_f": True}, "fp32"), ({"amx_bf16": True}, "bf16")]
)
def test_auto_is_bf16_only_where_the_hardware_has_it(monkeypatch, features, chosen):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)

    assert choose_precision("auto", torch.device("cpu")) == chosen


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 10, "micro_batch_size": 4}, "Try --batch-size 12"),
        ({"batch_size": 0}, "batch_size: Input should be greater than 0"),
        ({"lr": "nan"}, "lr: Input should be a finite number"),
        ({"max_step": 3}, "did you mean --max-steps?"),
        ({"task": "VQA X"}, "There is no task 'vqa x'"),
        ({"task": "vqa"}, "has no finished vqa shards"),
        ({"weights": "vqax=1"}, "like vqax=1,esnlive=1,vcr=1"),
        ({"resolution": 100}, "multiple of 16"),
        ({"model": "gigantic"}, "There is no model 'gigantic'"),
        ({"patience": 2}, "--patience needs validation"),
        ({"register": "a/b"}, "cannot name a model"),
        ({"lora": 4}, "--lora is for transformers models"),
    ],
)
def test_a_mistake_gets_a_message_and_no_training(shards, runs, capsys, changes, message):
    assert ofax("train", *flags(shards, runs / "a", **changes)) in (1, 2)

    assert message in capsys.readouterr().err
    assert not (runs / "a/metrics.jsonl").exists()


def test_missing_shards_name_the_command_that_makes_them(tmp_path, capsys):
    assert ofax("train", *flags(tmp_path / "none", tmp_path / "a")) == 1

    assert "ofax shard --task vqax" in capsys.readouterr().err
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"gradient_cliping": 2}, "Did you mean gradient_clipping"),
        ({"train_batch_size": 8}, "use --batch-size"),
        ({"zero_optimization": {"stage": 5}}, "must be 0, 1, 2, 3"),
    ],
)
def test_a_deepspeed_config_is_checked(tmp_path, content, message):
    (tmp_path / "ds.json").write_text(json.dumps(content))

    with pytest.raises(OfaxError, match=message):
        deepspeed_config(settings("shards", tmp_path, deepspeed_config=tmp_path / "ds.json"), 1)


def test_the_projects_deepspeed_config_is_the_one_that_is_read(tmp_path):
    written = json.loads((ROOT / "ds_config.json").read_text())

    used = deepspeed_config(settings("shards", tmp_path), ranks=2)

    assert used["zero_optimization"] == {**written["zero_optimization"], "stage": 1}
    assert used["gradient_clipping"] == written["gradient_clipping"]


def test_help_imports_no_heavy_library():
    script = (
        "import contextlib, sys, ofax.cli as cli\n"
        "for words in [[], *([name] for name in cli.COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): cli.main([*words, '--help'])\n"
        "assert not {'torch', 'mlflow', 'ray', 'transformers'} & set(sys.modules)"
    )

    done = run("python", "-c", script)

    assert done.returncode == 0 and "--micro-batch-size" in done.stdout, done.stderr


def test_a_setting_that_a_backbone_ignores_is_warned_of_only_if_it_was_given(tmp_path, capsys):
    def warnings(model, **given):
        load_model(
            resolve({"task": "vqax", "data": "shards", "model": model, **given}).replace(lr=1)
        )
        return re.findall(r"(--\S+) does nothing", capsys.readouterr().err)

    vlm = str(save_tiny_vlm(tmp_path))

    assert warnings(vlm) == warnings("nano", drop_path=0.2) == []
    assert warnings(vlm, drop_path=0.2) == ["--drop-path"]
    assert warnings("nano", image_tiles=2) == ["--image-tiles"]


def test_a_way_of_decoding_is_saved_though_the_run_never_used_it(shards, runs):
    fit(settings(shards, runs / "a", beams=2, stop_after=1))

    assert read_traits(runs / "a/model").decoding == {"beams": 2}
